"""The adaptive loop, which keeps the accuracy contract for every verb and every method.

A method is written as a generator of ``Attempt``s: solve, estimate, yield, improve. ``adapt`` is
the one place that accepts a result, keeps the best, reports, watches the clock, sees a stall and
raises.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from tnpde.core.context import Context
from tnpde.core.estimate import Estimate, reachable
from tnpde.core.limits import MIN_TOLERANCE, AccuracyError, Stalled

T = TypeVar("T")

PATIENCE = 6  # attempts in a row that may fail to make progress
_PROGRESS = 0.7  # the factor by which the error must fall within those

_STALLS = {
    "discretisation": "refining the space stopped reducing the error, as at a strong singularity",
    "algebraic": "the iteration for the discrete solution stopped converging",
    "data": "the data could not be approximated more closely. Smooth them",
    "rounding": "float64 rounding, magnified by the condition of the problem, allows no more",
}
_ACTIVITIES = {
    "discretisation": "the space was being refined",
    "algebraic": "the discrete solution was converging",
    "data": "the data were being approximated",
    "rounding": "rounding errors were in the way",
}


@dataclass(frozen=True)
class Attempt(Generic[T]):
    """A result with the estimate of its error.

    Attributes
    ----------
    result
        None while there is nothing to offer as ``best``.
    estimate : Estimate
    failure : AccuracyError, optional
        Why the method can go no further. It is raised unless this attempt is good enough.
    diagnosis : str, optional
        The cause to give if progress stalls here, where the method knows a more exact one than
        the largest part of the estimate says.
    size : str
        What the attempt took, such as "rank 12", for the message if time runs out.
    """

    result: T | None
    estimate: Estimate
    failure: AccuracyError | None = None
    diagnosis: str | None = None
    size: str = ""


class Convergence:
    """A sequence of errors, and the one test of whether it has stalled."""

    def __init__(self, *errors: float) -> None:
        self.errors = list(errors)

    def record(self, error: float) -> None:
        self.errors.append(error)

    def stalled(self, patience: int = PATIENCE) -> bool:
        """Whether the last ``patience`` errors have all failed to improve much on those before."""
        earlier, recent = self.errors[:-patience], self.errors[-patience:]
        return bool(earlier) and not min(recent) < _PROGRESS * min(earlier)


def adapt(
    attempts: Iterable[Attempt[T]], tol: float, context: Context, patience: int = PATIENCE
) -> T:
    """The first result whose estimate meets ``tol``.

    Raises
    ------
    AccuracyError
        If the attempts fail, stall or end, or the time runs out. It carries the best result.
    """
    best, least, convergence, attempt = None, math.inf, Convergence(), None
    try:
        for attempt in attempts:
            error = attempt.estimate.total
            if attempt.result is not None and error <= least:
                best, least = attempt.result, error
            context.report(error)
            if attempt.result is not None and error <= reachable(tol):
                if error <= tol:
                    return attempt.result
                raise AccuracyError(f"float64 rounding allows no tol below {MIN_TOLERANCE:g}.")
            context.deadline.check()
            if attempt.failure:
                raise attempt.failure
            convergence.record(error)
            if convergence.stalled(patience):
                break
        assert attempt is not None
        raise Stalled.because(attempt.diagnosis or _STALLS[attempt.estimate.largest])
    except AccuracyError as failure:
        cause = failure.cause
        if attempt is not None and cause == context.deadline.failure.cause:
            activity = f"{_ACTIVITIES[attempt.estimate.largest]}{', at ' * bool(attempt.size)}"
            cause = cause.replace(" ran out.", f" ran out while {activity}{attempt.size}.")
        raise failure.missed(least, tol, cause, best) from None
