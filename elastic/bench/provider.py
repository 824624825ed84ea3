"""Workers on order, and the bill for them."""

from collections import deque


class Provider:
    def __init__(self, workers: int, provisioning_s: float) -> None:
        self.ready = workers
        self.size = workers
        """Ready, or on their way."""
        self._provisioning_s = provisioning_s
        self._orders: deque[tuple[float, int]] = deque()

    def aim_for(self, size: int, now_s: float) -> None:
        """Going down, the latest orders are cancelled before any ready worker is given back."""
        surplus, self.size = self.size - size, size
        if surplus < 0:
            self._orders.append((now_s + self._provisioning_s, -surplus))
        while surplus > 0 and self._orders:
            due_s, count = self._orders.pop()
            if count > surplus:
                self._orders.append((due_s, count - surplus))
            surplus -= count
        self.ready = min(self.ready, size)

    def deliver_by(self, time_s: float) -> float | None:
        """When the next order arrives, if that is by this time. It is then ready."""
        if not self._orders or self._orders[0][0] > time_s:
            return None
        due_s, count = self._orders.popleft()
        self.ready += count
        return due_s
