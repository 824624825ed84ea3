"""What runs in the processes that the profiler starts: a recipe's ranks, and a script's."""
