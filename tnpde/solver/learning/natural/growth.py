"""Descent on a tensor network whose ranks and degrees grow until a tolerance is met."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from tnpde.core.adapt import Attempt, Convergence, adapt
from tnpde.core.context import Context, Deadline
from tnpde.core.estimate import Estimate
from tnpde.core.functions.function import Function
from tnpde.core.limits import AccuracyError
from tnpde.core.tensors.rounding import left_singular
from tnpde.solver.learning.loop import History
from tnpde.solver.learning.natural.descent import Descent
from tnpde.solver.learning.natural.tensor_networks import TensorNetwork

MAX_DIMENSION = 50_000  # of a tangent space
_PATIENCE = 8  # rounds without progress
_MARGIN = 0.85  # the share of the tolerance for descent; the rest is for converting the model


def grown(
    model: TensorNetwork,
    error: float,
    bold: bool,
    max_rank: int,
    max_sizes: Sequence[int],
    rng: np.random.Generator,
) -> TensorNetwork:
    """With the ranks and degrees that a smaller relative ``error`` asks for.

    Every node keeps the singular values that matter at this error, and a few more to find the
    next. An axis gains degrees while its last ones matter. A ``bold`` step widens them all, since
    a function may lack the degrees in between.
    """
    tree, ranks, sizes = model.tree, [], [axis.size for axis in model.axes]
    level = error * float(tree.cores[-1].norm()) / (4 * math.sqrt(len(tree.cores)))
    for k, factor in enumerate(tree.complements[1]):
        needed = int((left_singular(factor)[1] > level).sum())
        spare = 1 + (needed // 4 if needed == len(factor) else 0)
        ranks.append(min(max(needed, len(factor) * bold) + spare, max_rank))
        if (axis := tree.shape.leaves.get(k)) is not None:
            rows = (tree.cores[k] @ factor).norm(dim=1).cpu().numpy()
            used = int(np.flatnonzero(rows > level).max(initial=0)) + 1
            more = 2 + sizes[axis] // 2 if bold else 2 + used // 6  # an even function skips one
            sizes[axis] = min((sizes[axis] if bold else used) + more, max_sizes[axis])
    return model.padded(ranks, sizes, rng)


class Growth(ABC):
    """Rounds of a few steps each, with a measurement of the error between them.

    Attributes
    ----------
    best, error
        The most accurate model so far, and its measured error.
    history : History
        Its ``validation`` holds the measurements.
    max_sizes : list of int
        The most polynomials on each axis.
    """

    def __init__(self, descent: Descent, context: Context) -> None:
        self.descent, self.context = descent, context
        self.max_sizes = [48 if law else 400 for law in descent.model.box.laws]
        self.history, self._start = History(stopped="converged"), time.perf_counter()
        self.best, self.error = descent.model, math.inf

    @abstractmethod
    def measure(self) -> float:
        """The model's relative L2 error, on what training has not seen."""

    @abstractmethod
    def function(self, tol: float) -> Function:
        """The best model as a ``Function``, with its final error estimate."""

    def prepare(self, error: float, bold: bool) -> None:
        """Make the model and the data ready for a round, or raise ``AccuracyError``."""
        model, deadline = self.descent.model, self.context.deadline
        if isinstance(model, TensorNetwork):
            limits = self.context.rank_limit, self.max_sizes
            model = grown(model, min(error, 1.0), bold, *limits, self.descent.rng)
            dimension, times = model.tangent().dimension, self.history.seconds
            if dimension > MAX_DIMENSION:
                raise AccuracyError(f"The network needs more than {MAX_DIMENSION:,} parameters.")
            # A step's samples and its cost for each both grow with the dimension.
            growth = dimension / self.descent.notes.get("dimension", dimension)
            if len(times) > 1 and (times[-1] - times[-2]) * growth**2 > deadline.left:
                raise deadline.failure
        self.descent.model = model

    def settled(self, descents: list[float], loss: float) -> bool:
        """Whether more steps would gain little before the model grows."""
        return len(descents) >= 6 or descents[-1] < loss / 10

    def run(self, tol: float) -> Function:
        """A function within ``tol``, or ``AccuracyError`` with the best one."""
        try:
            with self.context.deadline.enforced():
                return adapt(self._attempts(tol), tol, self.context, _PATIENCE)
        except AccuracyError as failure:
            if not math.isfinite(self.error):
                raise
            stalled = failure.cause == self.diagnosis()
            with Deadline().enforced():  # the best model is worth converting, however late
                best = self._result(tol)
            if best.error_estimate <= tol:
                return best
            cause = self.diagnosis() if stalled else failure.cause
            raise failure.missed(best.error_estimate, tol, cause, best) from None

    def _result(self, tol: float) -> Function:
        result = self.function(tol)
        result.history = self.history
        return result

    def _attempts(self, tol: float) -> Iterator[Attempt[Function]]:
        """Converting a model is costly, so only one that promises to pass is offered."""
        history, convergence, descents, aim = self.history, Convergence(), [1.0, 0.0], _MARGIN * tol
        while True:
            history.validation[len(history)] = error = self.measure()
            convergence.record(error)
            # The least of many noisy measurements flatters, so a larger model must gain clearly.
            if error < 0.9 * self.error or error <= aim:
                self.best, self.error, history.best_step = self.descent.model, error, len(history)
            result = None
            if error <= aim:
                result, aim = self._result(tol), _MARGIN * aim
                error = result.error_estimate
            yield Attempt(result, Estimate(error), diagnosis=self.diagnosis())
            # If the steps still gain, it is they that are slow, and not the model that is small.
            levelled = len(descents) < 6 or descents[-1] < descents[0] / 3
            self.prepare(self.error, convergence.stalled(2) and levelled)
            descents = []
            while not self.context.deadline.passed:
                loss = self.descent.step()
                history.record(loss, time.perf_counter() - self._start, self.descent.notes)
                descents.append(self.descent.notes["descent"])
                if self.settled(descents, loss):
                    break

    def diagnosis(self) -> str:
        """The cause to give if the error stops falling here."""
        model, limit = self.descent.model, self.context.rank_limit
        if isinstance(model, TensorNetwork) and max(model.tree.ranks[:-1], default=0) >= limit:
            return f"the network reached max_rank={limit}. Raise max_rank"
        return (
            "descent stopped reducing the error. The function is noisy, is not smooth, or is "
            "beyond this model and step"
        )
