"""One step of time, solved at once: time is one more axis, with discontinuous elements.

The error that counts is the one at the step's end. What the elements miss early on has mostly
decayed by then, so a start that disagrees with the boundary needs only a few graded elements.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tnpde.core.context import Context
from tnpde.core.estimate import SAFETY
from tnpde.core.fields.field import Field
from tnpde.core.functions.function import Function
from tnpde.core.functions.separated import Separated, add
from tnpde.core.spaces.box import Face
from tnpde.core.spaces.space import NestedSpace
from tnpde.core.tensors.mpo import between
from tnpde.core.tensors.train import Train
from tnpde.solver.discretisation.tensor.levels import Comparison
from tnpde.solver.discretisation.tensor.linear import LinearSolve
from tnpde.solver.discretisation.tensor.problem import SeparatedEquation
from tnpde.solver.discretisation.tensor.sweeps import first_guess, solve_system
from tnpde.solver.discretisation.tensor.system import Load, System
from tnpde.solver.discretisation.tensor.tensor_product import TensorProduct
from tnpde.solver.discretisation.tensor.wells import bumps, wells
from tnpde.solver.problems.equation import Equation
from tnpde.solver.problems.traces import Trace


class TooLong(Exception):
    """The solution falls or grows so far within the step that one end would drown in the errors
    of the other."""


def sliced(function: Function, share: float) -> Separated:
    """A step's function, at that share of the step."""
    return replace(function.separated.fixed(function.box.dim - 1, share), error=0.0)


def _log_difference(first: Function, second: Function, share: float) -> float:
    return add([sliced(first, share), sliced(second, share).scaled(-1)]).log_norm


def _exp(log: float) -> float:
    return 0.0 if log == -math.inf or log != log else math.exp(min(log, 300))


@dataclass(frozen=True)
class Slab:
    """A step's solutions on two levels, and the log of the absolute error that both may have."""

    fine: Function
    coarse: Function
    log_rest: float
    spaces: Sequence[NestedSpace] = ()

    def at(self, share: float) -> tuple[Separated, float]:
        """The solution, and the log of its absolute error."""
        difference = math.log(SAFETY) + _log_difference(self.fine, self.coarse, share)
        return sliced(self.fine, share), float(np.logaddexp(difference, self.log_rest))


class Step(LinearSolve):
    """Errors are relative to ``exp(log_scale)``: the norm at the end, unless the solution passes
    through zero there or lies below ``exp(log_floor)``."""

    rise = 7.0  # the log of the most that an unstable mode may grow

    def __init__(
        self,
        problem: SeparatedEquation,
        source: Field,
        log_floor: float,
        tol: float,
        context: Context,
        start: Function | None,
    ) -> None:
        super().__init__(problem, source, tol, context, start)
        self.duration = float(problem.form.box.lengths[-1])
        self.log_floor = self.log_scale = log_floor
        self.fall = 1.0  # of the norm, from its mean over the step to the end
        self.limit = float(np.clip(tol * 1e11, 30, 1e3))

    def _compare(self, latest: Function | None, sweep_tol: float) -> Comparison:
        levels, sweep_tol = self.levels, max(sweep_tol / self.fall, 1e-14)
        lowest = min(levels.fine.spectrum.lowest, self._in_wells(levels.fine)[0])
        if not levels.form.equation.has_advection and lowest * self.duration < -self.rise:
            raise TooLong
        load = levels.fine.load(self.source)
        whole = levels.by_sweeps(self.source, load, latest, sweep_tol, self.context)
        assert whole.coarse is not None
        near = sliced(whole.function, 0.9).log_norm - math.log(10)
        self.log_scale = max(sliced(whole.function, 1.0).log_norm, near, self.log_floor)
        self.fall = max(1.0, _exp(whole.log_norm - self.log_scale))
        if self.fall > self.limit:
            raise TooLong
        at_end = _exp(_log_difference(whole.function, whole.coarse, 1.0) - self.log_scale)
        return whole._replace(
            log_norm=self.log_scale,
            difference=whole.difference if whole.failure else at_end,
            algebraic=2 * self.fall * whole.algebraic,
        )

    def _with_evidence(self, result: Function, compared: Comparison) -> Function:
        return result  # it would keep every step's matrices

    def _in_wells(self, system: System) -> tuple[float, Train | None]:
        """The least Rayleigh quotient of a state in a well of the reaction, and that state."""
        centres, least = self._wells
        states = bumps(system, centres) if least * system.form.box.lengths[-1] < -1 else []
        quotients = ((between(own, system.operator, own), own) for own in states)
        return min(quotients, key=lambda pair: pair[0], default=(math.inf, None))

    @cached_property
    def _wells(self) -> tuple[np.ndarray, float]:
        return wells(self.problem.form)

    def _guide(self, latest: Function) -> Function:
        (part,), train = latest.features[-1].partitions, latest.train
        weights = train.log_weights.new_tensor(np.array(part.breaks[1:])[part.owners] ** 1.5)
        last = train.cores[-1] * weights[:, None]
        return Function(
            latest.box, latest.features, Train((*train.cores[:-1], last), train.log_weights)
        )

    def slab(self, result: Function) -> Slab:
        if self.compared is None or self.compared.coarse is None:
            return Slab(result, result, -math.inf, self.spaces)
        rest = max(result.error_estimate - SAFETY * self.compared.difference, 1e-15)
        return Slab(result, self.compared.coarse, math.log(rest) + self.log_scale, self.spaces)

    def growth(self, probe: Separated | None) -> tuple[float, Separated]:
        """The log of the factor by which the step may magnify an error at its start.

        A probe is carried through the steps, without data. As in the power method it turns into
        the error that decays most slowly, and it starts as the separable part's.
        """
        system = self.levels.coarse
        if probe is None:
            sites = list(zip(system.bases, system.pencils, strict=True))[
                : len(system.form.box.space)
            ]
            cores = [(b.coefficients[:, : b.free] @ own.ground)[None, :, None] for b, own in sites]
            partitions = tuple(basis.partitions[0] for basis in system.bases[: len(cores)])
            probe = Separated(tuple(range(len(cores))), partitions, Train.of(cores))
        quotient, state = self._in_wells(system)
        if state is not None and quotient < system.spectrum.lowest:
            seed = sliced(system.function(state), 0.0)
            probe = add(
                [probe.to("cpu"), seed.to("cpu").scaled(log=probe.log_norm - seed.log_norm)]
            )
        load = Load(system.flux_loads([Trace(probe, [Face(len(system.bases) - 1, 0)], "")]), None)
        outcome = solve_system(
            system,
            load,
            first_guess(system, load),
            0.01 / self.fall,
            self.context,
        )
        end = sliced(system.function(outcome.train), 1.0).rounded(0.01)
        growth = max(end.log_norm - probe.log_norm, -20.0)
        return growth, probe if end.is_zero else end.scaled(log=-end.log_norm)


class NewtonStep(Step):
    """A step of Newton's method. One that is hard to resolve is better taken in two."""

    rise = 1.5

    def _in_wells(self, system: System) -> tuple[float, Train | None]:
        return math.inf, None  # they are the iterate's own, and Newton's steps must contract

    def _compare(self, latest: Function | None, sweep_tol: float) -> Comparison:
        before, compared = self.compared, super()._compare(latest, sweep_tol)
        slow = before is not None and compared.difference > max(0.01, before.difference / 2)
        if slow and self.levels.fine.spectrum.lowest < 0:
            raise TooLong
        return compared


class SpaceTime(TensorProduct):
    """The ``Discretisation`` of one time step. ``step`` is its last solve, and errors are relative
    to no less than ``exp(log_floor)``."""

    step: Step

    def __init__(self, equation: Equation, tol: float, context: Context, log_floor: float) -> None:
        super().__init__(equation, tol, context)
        self.log_floor = log_floor

    def solve(
        self, source: Field, tol: float, context: Context, guess: Function | None = None
    ) -> Function:
        kind = NewtonStep if self.inherited else Step
        self.step = kind(self, source, self.log_floor, tol, context, guess)
        result, self.result_spaces = self.step.run(), self.step.spaces
        return result

    def distance(self, new: Function, old: Function) -> float:
        return max(
            _exp(
                _log_difference(new, old, share)
                - max(sliced(new, share).log_norm, self.step.log_scale)
            )
            for share in (0.3, 0.6, 1.0)
        )
