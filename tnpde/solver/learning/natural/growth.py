"""Descent on a tensor network whose ranks and degrees grow until a tolerance is met."""

import math
import time
from abc import ABC, abstractmethod

import numpy as np

from tnpde.core.context import Deadline, Report
from tnpde.core.tensors.rounding import left_singular
from tnpde.solver.learning.loop import History
from tnpde.solver.learning.natural.descent import Descent
from tnpde.solver.learning.natural.tensor_networks import TensorNetwork

MAX_DIMENSION = 50_000  # of a tangent space
_PATIENCE = 7  # rounds without progress


def grown(
    model: TensorNetwork, error: float, bold: bool, max_rank: int, rng: np.random.Generator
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
            largest = 48 if model.box.laws[axis] else 400
            sizes[axis] = min((sizes[axis] if bold else used) + more, largest)
    return model.padded(ranks, sizes, rng)


class Growth(ABC):
    """Rounds of a few steps each, with a measurement of the error between them.

    Attributes
    ----------
    best, error
        The most accurate model so far, and its measured error.
    history : History
        Its ``validation`` holds the measurements.
    """

    def __init__(self, descent: Descent, max_rank: int, deadline: Deadline) -> None:
        self.descent, self.max_rank, self.deadline = descent, max_rank, deadline
        self.history, self._start = History(stopped="converged"), time.perf_counter()
        self.best, self.error = descent.model, math.inf

    @abstractmethod
    def measure(self) -> float:
        """The model's relative L2 error, on what training has not seen."""

    def prepare(self, error: float, bold: bool) -> str | None:
        """Make the model and the data ready for a round, or say why they cannot be."""
        model = self.descent.model
        if isinstance(model, TensorNetwork):
            model = grown(model, min(error, 1.0), bold, self.max_rank, self.descent.rng)
            dimension = model.tangent().dimension
            notes = self.descent.notes
            times = self.history.seconds
            # A step's samples and its cost for each both grow with the dimension.
            if (
                len(times) > 1
                and (times[-1] - times[-2]) * (dimension / notes["dimension"]) ** 2
                > self.deadline.left
            ):
                return self.deadline.failure.cause
            if dimension > MAX_DIMENSION:
                return f"the network passed {MAX_DIMENSION:,} parameters"
        self.descent.model = model
        return None

    def settled(self, descents: list[float], loss: float) -> bool:
        """Whether more steps would gain little before the model grows."""
        return len(descents) >= 6 or descents[-1] < loss / 10

    def run(self, tol: float, report: Report) -> str | None:
        """Go on until ``error`` meets ``tol``, or say what is in the way."""
        errors, history, descents = [math.inf] * _PATIENCE, self.history, [1.0, 0.0]
        while True:
            errors.append(error := self.measure())
            history.validation[len(history)] = error
            report(error)
            if error < self.error:
                self.best, self.error, history.best_step = self.descent.model, error, len(history)
            if error <= tol:
                return None
            if self.deadline.passed:
                return self.deadline.failure.cause
            if not min(errors[-_PATIENCE:]) < 0.8 * min(errors[:-_PATIENCE]):
                return self._stalled()
            # If the steps still gain, it is they that are slow, and not the model that is small.
            slow = min(errors[-2:]) > 0.8 * min(errors[:-2]) and (
                len(descents) < 6 or descents[-1] < descents[0] / 3
            )
            if obstacle := self.prepare(self.error, slow):
                return obstacle
            descents = []
            while not self.deadline.passed:
                loss = self.descent.step()
                history.record(loss, time.perf_counter() - self._start, self.descent.notes)
                descents.append(self.descent.notes["descent"])
                if self.settled(descents, loss):
                    break

    def _stalled(self) -> str:
        model = self.descent.model
        if (
            isinstance(model, TensorNetwork)
            and max(model.tree.ranks[:-1], default=0) >= self.max_rank
        ):
            return f"the network reached max_rank={self.max_rank}. Raise it"
        return (
            "descent stopped reducing the error. The function is noisy, is not smooth, or is "
            "beyond this model and step"
        )
