"""The solution in time on a mesh, and its derivatives."""

import math
from collections.abc import Sequence
from copy import copy
from functools import partial
from itertools import pairwise

import numpy as np

from tnpde.core.context import Context
from tnpde.core.functions.autograd import Derivatives
from tnpde.core.functions.function import Function
from tnpde.core.functions.functionals import Functional
from tnpde.core.functions.separated import Separated
from tnpde.core.limits import AccuracyError
from tnpde.solver.discretisation.fem.discrete import Discrete
from tnpde.solver.discretisation.fem.radau import Radau, Rejected
from tnpde.solver.discretisation.fem.refinement import MeshSpaces
from tnpde.solver.discretisation.fem.tangents import (
    GRADIENT_SLACK,
    NEGLIGIBLE,
    mixing,
    rate_data,
    representer,
)
from tnpde.solver.discretisation.fem.time_steps import MeshMarch, Vanished
from tnpde.solver.problems.equation import Problem


class MeshEvolution:
    """A ``Propagator`` on a mesh. Each time gets its steps and its refinement anew."""

    def __init__(self, problem: Problem, t_end: float, tol: float) -> None:
        self.problem, self.t_end, self.tol = problem, t_end, tol
        self._last: tuple[float, Function, list[float], MeshSpaces] | None = None

    def run(self, context: Context) -> None:
        march = MeshMarch(self.problem, self.t_end, self.tol, context)
        try:
            self._solve(march)
        except Vanished:
            pass  # earlier times are still to be had
        except AccuracyError:
            self.t_end = min(self.t_end, march.reached)
            raise

    def _solve(self, march: MeshMarch) -> None:
        mesh, context = self.problem.equation.mesh, march.context
        assert mesh is not None
        try:
            found = march.run(MeshSpaces.first(mesh, march.data, self.tol), march.data)
            if march.box.random:
                u = march.interpolated(found, march.data, march.exact)
            else:
                u = found.function(march.box, context)
        except AccuracyError as error:
            cause = f"at t={march.time:g}, " * math.isinf(march.reached) + error.cause
            estimate = error.best.error_estimate if error.best else math.inf
            raise error.missed(estimate, self.tol, cause, error.best) from None
        self._last = march.time, u, march.ends, found.spaces

    def at(self, time: float, context: Context) -> Function:
        if self._last is None or self._last[0] != time:
            self._solve(MeshMarch(self.problem, time, self.tol, context))
        assert self._last is not None
        return self._last[1]

    def derivatives(self, time: float, rates: Sequence[Problem], context: Context) -> Derivatives:
        self.at(time, context)
        assert self._last is not None
        march = MeshMarch(self.problem, time, GRADIENT_SLACK * self.tol, context)
        march.ends = list(self._last[2])
        return MarchAdjoint(march, self._last[3], rates, self.tol)


class TangentStepper:
    """The ``StateStepper`` of the solution, and of the tangents times some ``weights``."""

    def __init__(
        self, problem: Problem, rates: Sequence[Problem], weights: np.ndarray, radau: Radau
    ) -> None:
        used, discrete = np.flatnonzero(weights.any(1)), radau.discrete
        rates = [rates[k] for k in used.tolist()]
        self.radau, self.weights = radau, weights[used]
        self.initials = radau.projected([problem.initial, *(rate.initial for rate in rates)])
        self.rates = [
            Discrete(r.equation, r.source, discrete.space, discrete.factoriser) for r in rates
        ]

    def first(self) -> np.ndarray:
        return np.c_[self.initials[:, :1], self.initials[:, 1:] @ self.weights]

    def changes(self, stages: np.ndarray, start: float, end: float) -> list[np.ndarray]:
        """The rates of a step's loads and of its Dirichlet data, as ``(size, stages, rates)``."""
        places, traces = self.radau.places(start, end), self.radau.discrete.traces
        pairs = [
            (r.residual(stages, places), traces(r.total(r.values, places))) for r in self.rates
        ]
        return [np.stack(parts, -1) for parts in zip(*pairs, strict=True)]

    def step(self, state: np.ndarray, start: float, end: float, tol: float) -> np.ndarray:
        stages = self.radau.stages(state[:, :1], start, end, tol)
        linear = self.radau.linearised(stages, start, end, tol)
        loads, lifts = self.changes(stages, start, end)
        tangents = (
            linear.forward(state[:, [k]], loads @ weights, lifts @ weights)
            for k, weights in enumerate(self.weights.T, 1)
        )
        return np.hstack([stages[:, -1:], *tangents])


class MarchAdjoint(Derivatives):
    """The derivatives of the last state of a march, by the discrete adjoint of its steps.

    The mesh and the steps are first refined for one random mixture of the tangents. Tangents serve
    where a functional has no load, and with parameters.
    """

    def __init__(
        self, march: MeshMarch, spaces: MeshSpaces, rates: Sequence[Problem], tol: float
    ) -> None:
        self.march, self.count, problem = march, len(rates), march.problem
        self.rates = [rate.bound({}, problem.equation.box) for rate in rates]
        self.data = rate_data(self.rates)
        self._tangents: dict[int, Function] = {}
        spaces = MeshSpaces.first(spaces, self.data, tol)
        pilot = Discrete(problem.equation, problem.source, spaces.coarse, march.factoriser)
        y = pilot.draw(1, np.random.default_rng(0))[0]
        march.ends = march.seeing(pilot, self.data, y)
        state = march.last(self._stepper(np.eye(self.count))(Radau(pilot, y)), 1)
        self.floor = NEGLIGIBLE * math.sqrt(spaces.coarse.region().squares(state[:, :1]))
        march.stepper = self._stepper(mixing(state[:, :1], state[:, 1:], spaces.coarse))
        self.found = march.run(spaces, [])

    def _stepper(self, weights: np.ndarray) -> "partial[TangentStepper]":
        return partial(TangentStepper, self.march.problem, self.rates, weights)

    def tangent(self, index: int) -> Function:
        if index not in self._tangents:
            march = copy(self.march)
            march.context = march.context.restarted()
            march.stepper = self._stepper(np.eye(self.count)[:, [index]])
            y = march.checked[0] if march.box.random else np.empty((1, 0))
            known = np.hstack(
                [march.last(march.stepper(Radau(march.discrete, point)), 2)[:, 1:] for point in y]
            )
            if march.box.random:
                u = march.interpolated(self.found, [*march.data, *self.data], known, self.floor)
            else:
                u = march.discrete.space.function(march.box, known, Separated.constant())
            self._tangents[index] = u.to(march.context.device)
        return self._tangents[index]

    def pull(self, functional: Functional) -> list[float]:
        march = self.march
        if functional.load is None or march.box.random:
            return super().pull(functional)
        stepper = self._stepper(np.eye(self.count))(radau := Radau(march.discrete, np.empty(0)))
        ends = np.union1d(march.ends, np.convolve(march.ends, [0.5, 0.5])[1:-1])
        tol = march.accuracy(march.ends)
        history = [stepper.initials[:, :1]]
        slopes = np.zeros(self.count)
        dual = representer(functional.load, self.found.spaces.fine)
        try:
            for start, end in pairwise(ends):
                history.append(radau.stages(history[-1][:, -1:], start, end, tol))
            for start, end in reversed(list(pairwise(ends))):
                stages = history.pop()
                dual, *duals = radau.linearised(stages, start, end, tol).backward(dual)
                for weights, change in zip(duals, stepper.changes(stages, start, end), strict=True):
                    slopes += np.tensordot(weights, change)
        except Rejected:  # tangents can split a step
            return super().pull(functional)
        return (slopes + dual[:, 0] @ stepper.initials[:, 1:]).tolist()
