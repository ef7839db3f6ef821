"""The limits within which tnpde works, and the error that it raises at one."""

import math
import time
from typing import Any, Self

MAX_DIMENSION = 10_000
MAX_FEATURES = 2_400  # functions on one axis
MAX_CELLS = 500_000  # of a mesh
MAX_UNKNOWNS = 400_000  # of one finite element solve
MAX_SAMPLES = 1_000_000  # of one natural gradient step, or of one fit
MAX_EIGENPAIRS = 1_000
MAX_GRID_POINTS = 10**9  # points that a full contraction will sum
MAX_BYTES = 2**30  # any one train, dense export or local system
MAX_OPERATOR_BYTES = 2**32  # the one-axis matrices of a system, together
MIN_TOLERANCE = 1e-13  # what float64 leaves after a solve


class AccuracyError(RuntimeError):
    """The tolerance was not met. ``best`` is the best result so far, or None."""

    def __init__(self, message: str, best: Any = None) -> None:
        super().__init__(message)
        self.best, self.cause = best, message.rstrip(".")

    @classmethod
    def missed(cls, estimate: float, tol: float, cause: str, best: Any = None) -> Self:
        """``cause`` says what was in the way, and then the remedy."""
        if math.isfinite(estimate):
            error = cls(f"Estimated error {estimate:.1e} exceeds tol={tol:g}: {cause}.", best)
        else:
            error = cls(f"tol={tol:g} was not reached: {cause}.", best)
        error.cause = cause
        return error


class RoughData(AccuracyError):
    """A field has no train of low rank within the tolerance."""


def check_tol(tol: Any) -> float:
    if isinstance(tol, bool | str) or not hasattr(tol, "__float__"):
        raise TypeError(f"tol must be a number, not {tol!r}.")
    if not 0 < float(tol) < 1:
        raise ValueError(f"tol is a relative error and must lie between 0 and 1, but is {tol}.")
    return float(tol)


class Deadline:
    """The wall-clock time left to one call."""

    def __init__(self, seconds: float = math.inf) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds

    @property
    def passed(self) -> bool:
        return time.monotonic() > self._end

    @property
    def left(self) -> float:
        return self._end - time.monotonic()

    @property
    def complaint(self) -> str:
        return f"time_limit={self.seconds:g} s ran out. Raise time_limit or loosen tol"
