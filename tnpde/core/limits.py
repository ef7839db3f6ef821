"""The limits within which tnpde works, and the error that it raises at one."""

import math
import time
from typing import Any

MAX_DIMENSION = 10_000
MAX_FEATURES = 2_400  # functions on one axis
MAX_GRID_POINTS = 10**9  # points that a full contraction will sum
MAX_BYTES = 2**30  # any one train, dense export or local system
MIN_TOLERANCE = 1e-13  # what float64 leaves after a solve


class AccuracyError(RuntimeError):
    """The tolerance was not met. ``best`` is the best result so far, or None."""

    def __init__(self, message: str, best: Any = None) -> None:
        super().__init__(message)
        self.best = best


class Deadline:
    """The wall-clock time left to one call."""

    def __init__(self, seconds: float = math.inf) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds

    @property
    def passed(self) -> bool:
        return time.monotonic() > self._end

    @property
    def complaint(self) -> str:
        return f"time_limit={self.seconds:g} s ran out. Raise time_limit or loosen tol"
