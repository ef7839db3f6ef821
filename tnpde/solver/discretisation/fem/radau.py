"""Steps of time on a mesh, by collocation at four Radau points: of order seven, and L-stable.

This is the discontinuous Galerkin method in time under Radau's quadrature. So a start that
disagrees with the boundary enters weakly, and needs no care.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial import Legendre

from tnpde.core.fields.field import Field
from tnpde.solver.discretisation.fem.discrete import Discrete, Integral, factorised
from tnpde.solver.discretisation.fem.elements import INSIDE, Space
from tnpde.solver.problems.equation import Equation
from tnpde.solver.problems.terms import FormTerm

_NODES: np.ndarray = np.sort(Legendre([0, 0, 0, -1, 1], domain=[0, 1]).roots())
_POWERS = np.arange(1, len(_NODES) + 1)
# From the changes since the step's start to the slopes, both at the nodes.
_SLOPES = _POWERS * _NODES[:, None] ** (_POWERS - 1) @ np.linalg.inv(_NODES[:, None] ** _POWERS)
_RATES, _MODES = np.linalg.eig(_SLOPES)
_UPPER = _RATES.imag > 0  # the other modes are their conjugates

Correction = Callable[[np.ndarray], np.ndarray]


class Rejected(Exception):
    """The iteration for a step did not converge."""


class Radau:
    """The PDE and the source have time as their last axis. Times are shares of its interval."""

    def __init__(self, equation: Equation, source: Field, space: Space) -> None:
        self.discrete = Discrete(equation, source, space)
        self.inside, self.box, self.term = space.region(), equation.box, equation.nonlinearity
        self.mass = self.inside.matrix()
        timed = any(equation.box.dim - 1 in form.field.axes for form in self.discrete.forms)
        self.exact = not (timed or self.term)  # whether one correction solves a step
        self._corrections: dict[float, Correction] = {}

    def norm(self, columns: np.ndarray) -> float:
        return math.sqrt(abs(np.sum(columns * (self.mass @ columns))))

    def projected(self, field: Field) -> np.ndarray:
        """The column of a field of space alone."""
        load = Integral(field, INSIDE, [FormTerm(field)])
        return factorised(self.mass)(self.discrete.total([load], np.zeros((1, 1))))

    def _nonlinear(self, columns: np.ndarray, times: np.ndarray, order: int) -> np.ndarray:
        """``N(u)`` or its derivative, at the nodes."""
        assert self.term is not None
        space = self.box.from_unit(self.inside.nodes, self.box.space).T[:, :, None]
        time = self.box.from_unit(times, [self.box.dim - 1]).T
        term = self.term.derivative if order else self.term
        return term.at(self.box, [*space, time], self.inside.jets[()] @ columns, columns.std())

    def _left_side(self, times: np.ndarray) -> Correction:
        """The map from the stages to the left side at their times."""
        discrete, inside = self.discrete, self.inside
        samples = [discrete.sample(form, times) for form in discrete.forms]

        def apply(stages: np.ndarray) -> np.ndarray:
            total = np.zeros_like(stages)
            for form, values in zip(discrete.forms, samples, strict=True):
                region = discrete.space.region(form.region)
                for _, scale, trial, test in form.parts:
                    weights = scale * region.weights[:, None] * values
                    total += region.jets[test].T @ (weights * (region.jets[trial] @ stages))
            if self.term:
                weighted = inside.weights[:, None] * self._nonlinear(stages, times, 0)
                total += inside.jets[()].T @ weighted
            return total

        return apply

    def _correction(self, stages: np.ndarray, times: np.ndarray, length: float) -> Correction:
        """The inverse of the Jacobian, frozen within the step. In the modes of the collocation
        matrix, the stages decouple."""
        matrix, free = self.discrete.operator(times), self.discrete.free
        if self.term:
            matrix = matrix + self.inside.matrix(self._nonlinear(stages, times, 1).mean(1))
        shifted = (matrix + rate / length * self.mass for rate in _RATES[_UPPER])
        solves = [factorised(own.tocsr()[free][:, free]) for own in shifted]

        def apply(residual: np.ndarray) -> np.ndarray:
            parts = np.linalg.inv(_MODES)[_UPPER] @ residual[free].T
            solved = [solve(part) for solve, part in zip(solves, parts, strict=True)]
            return 2 * (_MODES[:, _UPPER] @ solved).real.T

        return apply

    def step(self, column: np.ndarray, start: float, end: float, tol: float) -> np.ndarray:
        """The solution at ``end``. The factors of an earlier step serve while they contract."""
        discrete, length = self.discrete, (end - start) * self.box.lengths[-1]
        times = (start + (end - start) * _NODES)[:, None] - 1e-14  # short of a jump at the end
        loads, left_side = discrete.total(discrete.loads, times), self._left_side(times)
        first = discrete.traces(discrete.total(discrete.values, times))
        first[discrete.free] = column[discrete.free]
        key = float(f"{length:.9g}")
        for _ in range(1 + (key in self._corrections)):
            stages, last = first.copy(), math.inf
            correct = self._corrections.pop(key, None) or self._correction(stages, times, length)
            for _ in range(25):
                slopes = self.mass @ (stages - column) @ _SLOPES.T / length
                change = np.zeros_like(stages)
                change[discrete.free] = correct(loads - slopes - left_side(stages))
                stages, size = stages + change, self.norm(change)
                if self.exact or size <= tol * self.norm(stages):
                    self._corrections = dict(list(self._corrections.items())[-3:]) | {key: correct}
                    return stages[:, -1:]
                if not size < 0.6 * last:
                    break
                last = size
        raise Rejected
