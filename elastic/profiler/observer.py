"""How a caller follows a profiling run."""

from elastic.profiles.measurements import Failure, Measurements, Point


class Observer:
    """Override what you need; by default nothing happens."""

    def started(self, measurements: Measurements, budget_s: float | None) -> None:
        """The setup is known. `measurements` holds the points of any run being resumed."""

    def working(self, activity: str) -> None:
        """Called when the activity changes, and again whenever it makes progress."""

    def measured(self, point: Point) -> None:
        """A point was saved."""

    def failed(self, failure: Failure) -> None:
        """A point ran out of memory, crashed or hung. The run goes on."""

    def warning(self, message: str) -> None:
        """Something that the user should know about the run as a whole."""
