"""PyTorch's data loaders as a queue, on a clock of their own."""

import itertools
from collections import deque


class Loaders:
    """They take turns. Each is asked for two batches ahead, and for another as one is taken."""

    def __init__(self, count, batch_s):
        self._batch_s, self._now_s = batch_s, 0.0
        self._free_s, self._turns = [0.0] * count, itertools.cycle(range(count))
        self._ready_s = deque()
        for _ in range(2 * count):
            self._ask()

    def train(self, compute_s):
        """Gives the step's time, with its wait."""
        began_s, self._now_s = self._now_s, max(self._now_s, self._ready_s.popleft())
        self._ask()
        self._now_s += compute_s
        return self._now_s - began_s

    def _ask(self):
        turn = next(self._turns)
        self._free_s[turn] = max(self._free_s[turn], self._now_s) + self._batch_s
        self._ready_s.append(self._free_s[turn])
