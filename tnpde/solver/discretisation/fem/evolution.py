"""The solution at one time on a mesh, to a tolerance."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from tnpde.core.context import Deadline, Report
from tnpde.core.fields.cross import Request
from tnpde.core.fields.field import Field
from tnpde.core.functions.function import Function
from tnpde.core.functions.separated import Separated
from tnpde.core.limits import AccuracyError
from tnpde.solver.discretisation.fem.radau import Radau, Rejected
from tnpde.solver.discretisation.fem.refinement import Pair, refine
from tnpde.solver.problems.equation import Equation
from tnpde.solver.problems.nonlinearity import Undefined, blow_up


class Vanished(AccuracyError):
    """The solution is too near zero, at this time, to have a relative accuracy."""


class BlownUp(AccuracyError):
    """``best`` is the last time that was reached."""


def _first_steps(radau: Radau, request: Request) -> list[float]:
    """The ends of steps that see how the fields change in time, at a few points of space."""
    discrete, rng = radau.discrete, np.random.default_rng(request.seed)
    ends = [np.linspace(0, 1, 5)]
    for field, region, _ in (*discrete.forms, *discrete.loads, *discrete.values):
        nodes = discrete.space.region(region).nodes
        for node in rng.choice(nodes, 3) if radau.box.dim - 1 in field.axes else ():
            (part,) = field.held(dict(enumerate(node.tolist()))).separated(request).partitions
            for (low, high), degree in zip(pairwise(part.breaks), part.degrees, strict=True):
                ends.append(np.linspace(low, high, 1 + 2 ** (degree // 8).bit_length()))
    return np.unique(np.concatenate(ends).round(15)).tolist()


class _March:
    """``ends`` are those of the coarse space's steps. The fine space takes two steps for each, so
    the distance between the spaces holds the error in time as well."""

    def __init__(
        self,
        equation: Equation,
        initial: Field,
        source: Field,
        time: float,
        tol: float,
        request: Request,
    ) -> None:
        box = equation.box.during(0.0, time or 1.0)
        self.equation, self.source = equation.bound({}, box), source.bound(box, {})
        self.initial, self.time, self.tol, self.request = initial, time, tol, request
        self.ends = [0.0]

    def _stepped(self, radau: Radau, column: np.ndarray, ends: Iterable[float]) -> np.ndarray:
        for start, end in pairwise(ends):
            if self.request.deadline.passed:
                raise AccuracyError.missed(math.inf, self.tol, self.request.deadline.failure.cause)
            column = radau.step(column, start, end, max(self.tol / 30 / len(self.ends) ** 2, 1e-14))
        return column

    def _states(self, radau: Radau, counts: Sequence[int]) -> Iterator[list[np.ndarray]]:
        """At each end, a solution for each count of parts of a step. A step that fails is split."""
        columns, k = [radau.projected(self.initial)] * len(counts), 1
        yield columns
        while k < len(self.ends):
            start, end = self.ends[k - 1 : k + 1]
            try:
                columns = [
                    self._stepped(radau, own, np.linspace(start, end, count + 1))
                    for own, count in zip(columns, counts, strict=True)
                ]
            except (Rejected, Undefined):
                if end - start < max(3e-4 * start, 1e-12):
                    cause, reached = blow_up(end * self.time), start * self.time
                    raise BlownUp.missed(math.inf, self.tol, cause, reached) from None
                self.ends.insert(k, (start + end) / 2)
            else:
                k += 1
                yield columns

    def _settled(self, radau: Radau) -> np.ndarray:
        """The last state, on steps that are split until halving them all changes little."""
        if self.time and len(self.ends) == 1:
            self.ends = _first_steps(radau, self.request)
        errors = [math.inf] * 7
        while min(errors[-6:]) <= 0.7 * min(errors[:-6]):
            found = []
            for whole, halved in self._states(radau, (1, 2)):
                found.append(radau.norm(whole - halved) / (radau.norm(halved) or 1.0))
            if found[-1] <= self.tol / 10:
                return whole
            errors.append(found[-1])
            # What a step adds to the gap counts as far as it survives the later ones.
            gaps, ends = np.array(found) + 1e-300, np.array(self.ends)
            lasting = np.minimum.accumulate(gaps[::-1])[::-1] / gaps
            blame = np.maximum(np.diff(gaps), gaps[1:] / 100) * lasting[1:]
            middles = (ends[1:] + ends[:-1])[blame >= blame.max() / 30] / 2
            self.ends = np.union1d(ends, middles).tolist()
        raise Vanished.missed(
            math.inf,
            self.tol,
            f"at t={self.time:g}, shorter steps stopped reducing the error, as where the solution "
            f"has decayed or cancelled to the rounding error of its earlier values",
        )

    def __call__(self, pair: Pair) -> tuple[np.ndarray, np.ndarray]:
        coarse, fine = (Radau(self.equation, self.source, own) for own in (pair.coarse, pair.fine))
        return self._settled(coarse), deque(self._states(fine, [2]), 1)[0][0]


def evolved_on_mesh(
    equation: Equation,
    initial: Field,
    source: Field,
    time: float,
    tol: float,
    seed: int,
    deadline: Deadline,
    report: Report,
) -> Function:
    """The solution at that time, on a mesh that is refined for it, or ``AccuracyError``."""
    march = _March(
        equation, initial, source, time, tol, Request(max(tol, 1e-6), deadline=deadline, seed=seed)
    )
    pair, column, error, obstacle = refine(
        march.equation, [initial, march.source], march, tol, deadline, report
    )
    result = pair.fine.function(equation.box, column, Separated.constant()).with_estimate(error)
    if obstacle:
        raise AccuracyError.missed(error, tol, f"at t={time:g}, {obstacle}", result)
    return result
