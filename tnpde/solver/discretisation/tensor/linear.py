"""The adaptive solve of a linear problem on a box: two levels, and what to improve."""

import math
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import count

from torch import Tensor

from tnpde.core.adapt import PATIENCE, Attempt, adapt
from tnpde.core.context import Context
from tnpde.core.estimate import EPSILON, SAFETY, Budget, Estimate, reachable
from tnpde.core.fields.approximations import Approximations
from tnpde.core.fields.cross import Request
from tnpde.core.fields.field import Field, separated_source
from tnpde.core.functions.expansion import Expansion, Reading
from tnpde.core.functions.function import Function
from tnpde.core.functions.separated import Separated, add
from tnpde.core.limits import MAX_FEATURES, AccuracyError, Stalled
from tnpde.core.linalg.exponential_sums import density_for
from tnpde.core.tensors.plans import shared
from tnpde.solver.discretisation.protocol import singular
from tnpde.solver.discretisation.tensor import readings, stability
from tnpde.solver.discretisation.tensor.boundary_sums import by_boundary_sums
from tnpde.solver.discretisation.tensor.direct import Direct
from tnpde.solver.discretisation.tensor.levels import Comparison, Levels
from tnpde.solver.discretisation.tensor.look_ahead import refined_ahead
from tnpde.solver.discretisation.tensor.problem import SeparatedEquation, check_size, too_rough
from tnpde.solver.discretisation.tensor.sensitivity import (
    Sensitivity,
    data_size,
    inverse_norm,
    no_solution,
    sensitivity,
)
from tnpde.solver.discretisation.tensor.stability import Stability
from tnpde.solver.discretisation.tensor.sweeps import SweepSchedule
from tnpde.solver.discretisation.tensor.system import System

_KEPT_SIZE = 500  # a larger space serves one source, and would slow down the next
_SWEPT_RANK = 12  # up to which sweeps find a solution sooner than exponential sums do
_SWEPT_CONDITION = 1e3  # past which a direct solve does not give way to sweeps
_ILL_CONDITIONED = 1e6  # a condition number past which rounding is blamed on the operator


class LinearSolve:
    """The solve for one source, from a ``start`` if there is one. A subclass changes what is
    compared. Afterwards ``spaces``, ``levels`` and ``compared`` are those of the result."""

    max_size = MAX_FEATURES  # of an axis. Only a smaller one binds a direct solve
    duration = math.inf  # for how long the data act

    def __init__(
        self,
        problem: SeparatedEquation,
        field: Field,
        tol: float,
        context: Context,
        start: Function | None = None,
    ) -> None:
        self.problem, self.field, self.context = problem, field, context
        self.asked, self.tol = tol, reachable(tol)
        self.start = None if start is None or start.separated.is_zero else start
        self.request = Request.within(context, Budget(self.tol).source)
        self.spaces = problem.spaces
        self.compared: Comparison | None = None
        # Whether sweeps have stalled, or the condition is too bad for them. In a dense basis, the
        # rounding error of the largest diffusion falls on the least, and both levels may share it.
        self._factorising = self._contrast_cause() is not None
        self._summing = False  # whether exponential sums have taken over the Dirichlet data
        self._compared_once = False  # after which estimates must stay alike, to show progress

    @property
    def levels(self) -> Levels:
        return self.problem.hierarchy.levels(self.spaces)

    @property
    def direct(self) -> Direct | None:
        """The sparse systems that take the place of the ``levels``, if any do."""
        if not self.problem.equation.stationary or self.context.max_rank is not None:
            return None
        return self.problem.hierarchy.direct(self.spaces, forced=self._factorising)

    def _checked_size(self) -> int:
        limit = math.inf if self.direct else MAX_FEATURES
        return check_size(self.spaces, self.max_size if self.max_size < MAX_FEATURES else limit)

    def run(self) -> Function:
        result = adapt(self._attempts(), self.asked, self.context)
        if self._checked_size() <= _KEPT_SIZE or self.problem.inherited:
            self.problem.spaces = self.spaces
        self.start = None  # the evidence keeps this solve, and should not keep those before it
        return result if self.compared is None else self._with_evidence(result, self.compared)

    def _with_evidence(self, result: Function, compared: Comparison) -> Function:
        form, hierarchy, spaces = self.problem.form, self.problem.hierarchy, self.spaces
        data = Approximations(form.box, [*self._data(), *form.approximations])
        centred = form.constant_null_space and bool(compared.coarse or compared.untruncated)

        def companion() -> Expansion:
            coarse = compared.coarse or compared.function
            if compared.summed_coarse is not None:
                coarse = Function(form.box, coarse.features, compared.summed_coarse())
            return (coarse - compared.function + result if centred else coarse).expansion

        def defect(reading: Reading, scale: float) -> Tensor:
            if compared.untruncated is not None:
                whole = compared.untruncated().expansion
                residual = whole.read(reading) - compared.function.expansion.read(reading)
            else:
                system, train = hierarchy.levels(spaces).fine, compared.function.train
                residual = readings.defect(system, system.load(self.source), train, reading)
            return residual.abs() + scale * data.misfit(reading)

        def exact(reading: Reading, error: float, context: Context) -> tuple[Tensor, float]:
            read = partial(self._exact_reading, reading)
            values, difference = readings.settled(read, hierarchy, spaces, error, context)
            return values, difference + float(values.abs().max()) * data.misfit(reading)

        return result.with_evidence(
            companion=companion,
            defect=defect if compared.coarse or compared.untruncated else None,
            exact=exact if not compared.untruncated and self._reads_exactly() else None,
            peaks=lambda: data.peaks,
        )

    def _data(self) -> list[tuple[Field, Separated]]:
        return [(self.field, self.source.scaled(self.problem.equation.sign))]

    def _reads_exactly(self) -> bool:
        form = self.problem.form
        plain = not (form.constant_null_space and form.box.random)
        return form.separable and plain and bool(self.levels.fine.spectrum.decay)

    def _exact_reading(self, reading: Reading, system: System, effort: int) -> Tensor:
        return readings.steady_reading(system, self.source, reading, self.tol, effort)

    def _attempts(self) -> Iterator[Attempt[Function]]:
        problem, budget = self.problem, Budget(self.tol)
        self._check_data()
        self._see_source()
        self._refine_on_surrogate()
        latest, sweeps = self.start, SweepSchedule(budget, self.start, problem.form)
        for attempt in count():
            size = self._checked_size()
            if not (stable := self._stability(cheaply=True)).settled:
                self._refine_for(stable)
                continue
            if self._is_zero():
                latest = Function.of(problem.form.box, self.source.to(self.context.device))
                compared = Comparison(latest, -math.inf, 0.0, 0.0)
            else:
                self.compared = compared = self._compare(latest, sweeps.tol)
            if isinstance(compared.failure, Stalled) and self._found_another_way():
                continue
            estimate, fixed = self._estimate(compared, stable)
            lost = compared.failure or (attempt >= PATIENCE // 2 and estimate.total > 0.2)
            if estimate.total <= self.tol or lost:
                stable = self._stability(cheaply=False)
                if compared.coarse and stable.settled and self.levels.allow_for(stable.gain):
                    self.compared = compared = self._compare(compared.function, sweeps.tol)
                estimate, fixed = self._estimate(compared, stable)
            latest = compared.function.with_estimate(estimate.total)
            swept = compared.coarse is not None
            anchored = problem.form.constant_null_space and (swept or compared.untruncated)
            data_limited = fixed.data + fixed.rounding > max(self.tol / 2, compared.difference)
            yield Attempt(
                self._centred(latest) if anchored else latest,
                estimate,
                failure=None
                if data_limited or not stable.settled
                else self._explained(compared.failure),
                diagnosis=self._contrast_cause()
                or (None if stable.settled else singular(problem.equation)),
                size=f"rank {max(latest.train.ranks)} and {size} functions on an axis",
            )
            if not stable.settled:
                self._refine_for(stable)
            elif data_limited:
                self._tighten_data(fixed, budget)
            else:
                guide, hierarchy = self._guide(latest), problem.hierarchy
                unclear = swept and sweeps.hides(compared.difference)
                if swept and not attempt and self._looked_ahead(guide, budget):
                    sweeps.tol = sweeps.final
                elif not unclear or hierarchy.indicator(self.spaces, guide) > sweeps.tol:
                    # Rough sweeps show the tails on parameter axes well, and those are cheap.
                    rough = swept and sweeps.tol > sweeps.final and not problem.form.box.random
                    target = max(budget.discretisation, sweeps.tol * rough)
                    self.spaces = hierarchy.refined(self.spaces, guide, target)
                sweeps.tighten(compared.difference)

    def _looked_ahead(self, u: Function, budget: Budget) -> bool:
        """Whether the spaces could be refined all the way at once."""
        problem, target = self.problem, budget.discretisation
        plain = problem.equation.stationary and not problem.inherited and problem.form.box.dim > 2
        if not plain or problem.hierarchy.indicator(self.spaces, u) < 2 * target:
            return False
        spaces = refined_ahead(problem.hierarchy, self.spaces, self.source, u, target)
        self.spaces = spaces or self.spaces
        return spaces is not None

    def _compare(self, latest: Function | None, sweep_tol: float) -> Comparison:
        """The solutions on both levels."""
        if direct := self.direct:
            return direct.compare(self.source, self.tol)
        self._summing |= latest is not None and max(latest.train.ranks) > _SWEPT_RANK
        if self._summing and (summed := self._by_boundary_sums()):
            return summed
        levels, load = self.levels, self.levels.fine.load(self.source)
        return levels.by_sums(load, self.tol, self.context.max_rank) or levels.by_sweeps(
            self.source, load, latest, sweep_tol, self.context, self._shortfall
        )

    def _by_boundary_sums(self) -> Comparison | None:
        form, levels = self.problem.form, self.levels
        plain = form.values and form.separable and form.symmetric and self.context.max_rank is None
        if not (plain and (spectrum := levels.fine.spectrum).decay):
            return None
        times = spectrum.times(error := self.tol / 30, density_for(error))
        result = by_boundary_sums(levels, self.source, times, error, self.tol)
        if result is None or result.summed_coarse is None:
            return None
        # The rule is too sparse for values in many dimensions, so they are checked as after sweeps.
        return result._replace(
            coarse=levels.fine.function(result.summed_coarse()), untruncated=None
        )

    def _found_another_way(self) -> bool:
        """After sweeps have stalled, whether exponential sums or a direct solve are left to try."""
        form = self.problem.form
        if not self._summing and form.values and form.separable and form.symmetric:
            self._summing = True
            return True
        tried, self._factorising = self._factorising, True
        return not tried and self.direct is not None

    def _shortfall(self, richer: Function, error: float) -> float:
        """What the spaces miss of a solution in the enriched ones, if that or its algebraic error
        already rules it out."""
        if self._compared_once:
            return 0.0
        missed = self.problem.hierarchy.indicator(self.spaces, richer)
        self._compared_once = max(SAFETY * missed, error) <= self.tol
        return 0.0 if self._compared_once else missed

    def _estimate(self, compared: Comparison, stable: Stability) -> tuple[Estimate, Sensitivity]:
        fixed = Sensitivity(0.0, 0.0, "", 0.0)
        if not self._is_zero():
            if direct := self.direct:
                gain, _, scale = direct.inverses[1]
                self._factorising |= gain * scale > _SWEPT_CONDITION
            else:
                system, scale = self.levels.fine, self.levels.fine.spectrum.scale
                gain = inverse_norm(
                    system, self.source, compared.log_norm, self.duration, stable.gain
                )
            fixed = sensitivity(
                self.problem.form, self.source, compared.log_norm, gain, scale, compared.contrast
            )
        # While the inverse is unsettled, agreement between the levels means nothing.
        difference = max(SAFETY * compared.difference, 0.0 if stable.settled else 1.0)
        return Estimate(difference, compared.algebraic, fixed.data, fixed.rounding), fixed

    def _stability(self, cheaply: bool) -> Stability:
        """Unless the spectrum is known, the check takes solves, and waits for a likely result."""
        form = self.problem.form
        if not form.equation.stationary:
            return Stability()
        plain = form.separable and form.symmetric
        if not plain and (cheaply or self.problem.inherited):  # Newton's method tests contraction
            return Stability()
        if direct := self.direct:
            return stability.by_factors(direct, self.tol)
        if plain:
            return stability.by_spectrum(self.levels, self.tol)
        return stability.by_inverse_iteration(self.levels, self.tol, self.context)

    def _refine_for(self, stable: Stability) -> None:
        self.context.deadline.check()
        if stable.mode is not None:
            self.spaces = self.problem.hierarchy.refined(self.spaces, stable.mode, self.tol)
        self.spaces = shared(lambda space: space.enriched(), self.spaces)

    def _guide(self, latest: Function) -> Function:
        """What the spaces are refined for."""
        return latest

    def _is_zero(self) -> bool:
        return self.source.is_zero and not (self.problem.form.values or self.problem.form.fluxes)

    def _check_data(self) -> None:
        form = self.problem.form
        if form.worst[0] > 10 * self.tol:
            raise too_rough(form.worst[1], form.worst[0], self.context)
        for function, _, name in (*form.values, *form.fluxes):
            if function.error > max(1e4 * self.problem.data_tol, 1e-3):
                raise too_rough(name, function.error, self.context)

    def _refine_on_surrogate(self) -> None:
        """With many different axes, first find the spaces on a cheaper problem that is like it."""
        if self._is_zero() or (hierarchy := self.problem.hierarchy.surrogate(self.spaces)) is None:
            return
        run = copy(self)
        run.problem, run.tol, run.context = copy(self.problem), 0.7 * self.tol, self.context.quiet
        run.problem.hierarchy = hierarchy
        with suppress(AccuracyError, ValueError):  # what fails there may well succeed here
            adapt(run._attempts(), run.tol, run.context)
            self.spaces = run.spaces

    def _see_source(self) -> None:
        """Separate the source, and refine the spaces until they see it."""
        form = self.problem.form
        source = separated_source(self.field, self.request).scaled(form.equation.sign)
        large = max(source.train.modes) * max(source.train.ranks) > 20_000
        if source.error > self.tol and (large or self.context.deadline.passed):
            raise too_rough(self.field.name, source.error, self.context)  # a solve would take long
        if 1e-13 < 10 * source.error < self.request.tol and max(source.train.ranks) > 2:
            slack = self.request.tol / 2  # it was approximated more closely for another use
            source = replace(source.rounded(slack), error=source.error + slack)
        self.spaces = self.problem.seeing(self.spaces, source, self.tol)
        if form.constant_null_space and form.symmetric and (form.fluxes or not source.is_zero):
            log_size, inflow, error = data_size(form, source)
            if abs(inflow) > max(self.tol / 10, 10 * error, 1e-13):
                raise no_solution(form.equation.sign * inflow * math.exp(min(log_size, 700)))
            if abs(inflow) > self.tol / 1e6:
                source = add([source, Separated.constant(-inflow, log_size)])
        self.source = source

    def _centred(self, solution: Function) -> Function:
        """The solution of zero mean, where constants are a null space. The system puts any part of
        the source that has no solution into the mean."""
        form = self.problem.form
        mean = solution.separated.integrated(form.box.space)
        size = math.copysign(math.exp(mean.log_norm), mean.mean())
        excess = size * self.problem.hierarchy.layout.anchor
        certain = abs(size) > 10 * solution.error_estimate * math.exp(solution.separated.log_norm)
        if certain and abs(excess) > self.tol * math.exp(data_size(form, self.source)[0]):
            raise no_solution(form.equation.sign * excess)
        return solution - Function.of(form.box, replace(mean, error=0.0))

    def _tighten_data(self, fixed: Sensitivity, budget: Budget) -> None:
        """Approximate again, more closely, the data whose error is in the way."""
        problem, tol = self.problem, self.tol
        if fixed.rounding > budget.rounding:
            raise AccuracyError.because(self._rounding_cause(fixed.rounding))
        if fixed.source > fixed.operator:
            name, error, asked = self.field.name, self.source.error, self.request.tol
            self.request = Request.within(self.context, error * tol / fixed.source / 10)
            possible = error <= asked and self.request.tol < asked
        else:
            traces = (*problem.form.values, *problem.form.fluxes)
            name, asked = fixed.culprit, problem.data_tol
            error = max([problem.form.worst[0], *(trace.function.error for trace in traces)])
            wanted = max(min(error, asked) * tol / fixed.operator / 10, 1e-14)
            if possible := error <= 10 * asked and wanted < asked:
                problem.separate(tol, wanted, self.context)
                self.spaces = problem.seeing_all(self.spaces, tol)
        if not possible:
            raise too_rough(name, error, self.context)
        self._see_source()

    def _contrast_cause(self) -> str | None:
        """The cause of a stall, if the least diffusion drowns in the rounding of the largest."""
        if (contrast := self.problem.form.contrast) * EPSILON < self.tol / 30:
            return None
        return (
            f"the diffusion varies by a factor of {contrast:.0e}, which magnifies float64 rounding "
            f"as much. Lower the contrast"
        )

    def _explained(self, failure: AccuracyError | None) -> AccuracyError | None:
        cause = self._contrast_cause() if isinstance(failure, Stalled) else None
        return AccuracyError.because(cause) if cause else failure

    def _rounding_cause(self, rounding: float) -> str:
        equation, direct = self.problem.equation, self.direct
        cancels = (
            direct.inverses[1].gain * direct.inverses[1].scale > 10
            if direct
            else self.levels.fine.spectrum.lowest < 0
        )
        if rounding > _ILL_CONDITIONED * 1e-16 and equation.stationary and cancels:
            return singular(equation)
        return (
            f"float64 rounding alone makes an error of {rounding:.0e}, because the solution is far "
            f"smaller than its data or the problem is ill-conditioned"
        )
