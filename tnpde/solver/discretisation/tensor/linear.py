"""The loop that refines until the error estimate meets the tolerance."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace

import torch

from tnpde.core.fields.cross import Request
from tnpde.core.fields.field import Field, separated_source
from tnpde.core.functions.function import Function
from tnpde.core.functions.separated import Separated, add
from tnpde.core.limits import MAX_FEATURES, MIN_TOLERANCE, AccuracyError, Deadline, RoughData
from tnpde.core.spaces.hp import Space
from tnpde.core.tensors.plans import shared
from tnpde.solver.discretisation.tensor.hierarchy import Hierarchy
from tnpde.solver.discretisation.tensor.levels import Comparison, Levels, Tuning
from tnpde.solver.discretisation.tensor.sensitivity import (
    Sensitivity,
    data_size,
    no_solution,
    sensitivity,
)
from tnpde.solver.problems.pde import PDE
from tnpde.solver.problems.weak_form import WeakForm

Report = Callable[[float], None]  # is told each new error estimate

SAFETY = 2.0  # covers the richer space's error as long as that is at most 0.9 of the other's
_MAX_STEPS = 60
MAX_RANK = 256
_KEPT_SIZE = 500  # a larger mesh serves one source, and would slow down the next
STALLED = "refinement stopped reducing the error, at a singularity or at rounding error. Loosen tol"
RESONANCE = (
    "the problem is at or near a resonance, where the operator has an eigenvalue of zero and no "
    "unique solution. Change the reaction or the domain"
)


class Stopped(Exception):
    """Refinement cannot go on, for the reason given."""

    error = AccuracyError


class _TooRough(Stopped):
    error = RoughData


def too_rough(name: str, error: float, deadline: Deadline) -> Stopped:
    late = f" before time_limit={deadline.seconds:g} s ran out" * deadline.passed
    return _TooRough(
        f"{name[0].lower() + name[1:]} could be approximated only to {error:.1e}{late}. It is "
        f"noisy or singular, oscillates too fast, or needs too high a rank, as does a jump or kink "
        f"that does not follow the axes. Smooth it or loosen tol"
    )


def silent(error: float) -> None:
    """The report that nobody reads."""


def check_size(spaces: Sequence[Space], limit: int = MAX_FEATURES) -> int:
    """The largest size, which must leave room for enrichment."""
    if (size := max(space.size for space in spaces)) > 0.75 * limit:
        raise Stopped(f"an axis reached the limit of {limit:,} basis functions. Loosen tol")
    return size


class Solver:
    """Solves one PDE in the default features, and keeps its meshes for the next source.

    Given ``spaces`` are taken to see the data already.
    """

    def __init__(
        self,
        pde: PDE,
        tol: float,
        max_rank: int | None,
        device: torch.device,
        seed: int,
        deadline: Deadline,
        spaces: Sequence[Space] = (),
    ) -> None:
        self.pde, self.device, self.seed, self._given = pde, device, seed, list(spaces)
        self.max_rank, self.max_diagonal_rank = max_rank or MAX_RANK, max_rank or math.inf
        # The ranks of a random coefficient grow quickly with its accuracy, and the cost with them.
        data_tol = tol / (20 if pde.box.random else 1e3)
        self.prepare(max(tol, MIN_TOLERANCE), max(data_tol, 1e-14), deadline)

    def prepare(self, tol: float, data_tol: float, deadline: Deadline) -> None:
        self.data_tol = data_tol
        self.form = WeakForm(self.pde, Request(data_tol, deadline=deadline, seed=self.seed))
        self.hierarchy = Hierarchy(self.form, self.device)
        self.spaces = self._given or self.hierarchy.start(max(tol, self.form.worst[0]))

    def resume(self, spaces: Sequence[Space], tuning: Tuning, data_tol: float) -> None:
        """Take over what another solver of this PDE has learned from its sources."""
        if data_tol != self.data_tol:
            self.prepare(1e-3, data_tol, Deadline())
        self.spaces, self.hierarchy.tuning = list(spaces), tuning

    def seeing(self, spaces: Sequence[Space], data: Separated, tol: float) -> list[Space]:
        if self._given:
            return list(spaces)
        return self.hierarchy.resolving(spaces, [data], max(tol, data.error))

    def solve(
        self, source: Field, tol: float, deadline: Deadline, report: Report = silent
    ) -> Function:
        """The solution to relative L2 error ``tol``, or ``AccuracyError``."""
        return Refinement(self, source, tol, deadline, report).run()


class Refinement:
    """The refinement for one source, from a ``start`` if there is one. A subclass changes what is
    compared. Afterwards ``spaces`` and ``levels`` are those of the result."""

    max_size = MAX_FEATURES

    def __init__(
        self,
        solver: Solver,
        field: Field,
        tol: float,
        deadline: Deadline,
        report: Report = silent,
        start: Function | None = None,
    ):
        self.solver, self.field, self.deadline, self.report = solver, field, deadline, report
        self.asked, self.tol = tol, tol if tol >= MIN_TOLERANCE else 1e-9
        self.start = None if start is None or start.separated.is_zero else start
        self.best: Function | None = None
        self.request = Request(max(self.tol / 100, 1e-14), deadline=deadline, seed=solver.seed)
        self.spaces = solver.spaces

    @property
    def levels(self) -> Levels:
        return self.solver.hierarchy.levels(self.spaces)

    def run(self) -> Function:
        error = AccuracyError
        try:
            result = self._refine()
            if result.error_estimate <= self.asked:
                return result
            cause = f"float64 rounding allows no tol below {MIN_TOLERANCE:g}. Loosen tol"
        except Stopped as stop:
            cause, error = str(stop), stop.error
        estimate = math.inf if self.best is None else self.best.error_estimate
        raise error.missed(estimate, self.asked, cause, self.best)

    def _compared(
        self, levels: Levels, source: Separated, latest: Function | None, inner: float
    ) -> Comparison:
        """The solutions on both levels. Sweeps take ``inner`` as their tolerance."""
        load, solver = levels.fine.load(source), self.solver
        return levels.by_sums(load, self.tol, solver.max_diagonal_rank) or levels.by_sweeps(
            source, load, latest, inner, solver.max_rank, self.deadline
        )

    def _sensitivity(self, levels: Levels, source: Separated, log_norm: float) -> Sensitivity:
        return sensitivity(levels.fine, source, log_norm)

    def _guide(self, latest: Function) -> Function:
        """What the meshes are refined for."""
        return latest

    def _is_zero(self, source: Separated) -> bool:
        return source.is_zero and not (self.solver.form.values or self.solver.form.fluxes)

    def _refine(self) -> Function:
        solver, tol = self.solver, self.tol
        if solver.form.worst[0] > 10 * tol:
            raise too_rough(solver.form.worst[1], solver.form.worst[0], self.deadline)
        for function, _, name in (*solver.form.values, *solver.form.fluxes):
            if function.error > max(1e4 * solver.data_tol, 1e-3):
                raise too_rough(name, function.error, self.deadline)
        source, spaces = self._prepared(solver.spaces)
        if self._is_zero(source):
            self.spaces = spaces
            self._check_resonance(solver.hierarchy.levels(spaces))
            self.best = Function.of(solver.form.box, source.to(solver.device))
            return self.best
        if (surrogate := solver.hierarchy.surrogate(spaces)) is not None:
            spaces = self._surrogate_spaces(surrogate, spaces)
        least, first, lead = (tol / 2, 2e-3, 50) if solver.form.high_rank else (tol / 12, 1e-4, 300)
        latest, estimates = self.start, [math.inf] * 6
        if latest is not None and latest.error_estimate:
            first = min(first, latest.error_estimate / lead)
        inner = max(least, first)
        for _ in range(_MAX_STEPS):
            size = check_size(spaces, self.max_size)
            levels = solver.hierarchy.levels(spaces)
            if not self._check_resonance(levels):
                spaces = shared(lambda space: space.enriched(), spaces)
                continue
            compared = self._compared(levels, source, latest, inner)
            swept = compared.coarse is not None
            fixed = self._sensitivity(levels, source, compared.log_norm)
            estimate = SAFETY * compared.gap + compared.algebraic + fixed.total
            estimate = estimate if math.isfinite(estimate) else math.inf
            latest = compared.function.with_estimate(estimate)
            result = (
                self._centred(latest, source)
                if solver.form.constant_null_space and swept
                else latest
            )
            if self.best is None or estimate <= self.best.error_estimate:
                self.best = result
            self.report(estimate)
            if estimate <= tol:
                self.spaces = spaces
                solver.spaces = spaces if size <= _KEPT_SIZE else solver.spaces
                return result

            estimates.append(estimate)
            if fixed.total > max(tol / 2, compared.gap):
                source, spaces = self._sharpened(fixed, source, spaces)
                continue
            self._check_progress(compared, levels, estimates)
            if (
                not swept
                or compared.gap > 3 * inner
                or (inner <= least and compared.gap > inner / 2)
                or inner <= tol / 12
            ):
                target = max(tol / 8, inner if swept and inner > least else 0.0)
                spaces = solver.hierarchy.refined(spaces, self._guide(latest), target)
            if inner <= least and compared.gap < 2 * inner:  # the sweeps' own error is in the way
                least = max(least / 2, tol / 12)
            inner = max(least, min(inner, compared.gap / lead))
        raise Stopped("refinement did not converge. Loosen tol")

    def _surrogate_spaces(self, hierarchy: Hierarchy, spaces: list[Space]) -> list[Space]:
        run = copy(self)
        run.solver, run.tol, run.report = copy(self.solver), 0.7 * self.tol, silent
        run.solver.hierarchy, run.solver.spaces = hierarchy, spaces
        with suppress(Stopped, ValueError):  # what fails there may well succeed here
            run._refine()
            return list(run.spaces)
        return spaces

    def _prepared(self, spaces: Sequence[Space]) -> tuple[Separated, list[Space]]:
        """The source in separated form, and meshes that see it."""
        form = self.solver.form
        source = separated_source(self.field, self.request).scaled(form.pde.sign)
        large = max(source.train.modes) * max(source.train.ranks) > 20_000 or self.deadline.passed
        if source.error > self.tol and large:  # even a rough solution would take long
            raise too_rough(self.field.name, source.error, self.deadline)
        if 1e-13 < 10 * source.error < self.request.tol and max(source.train.ranks) > 2:
            slack = self.request.tol / 2  # it was approximated more closely for another use
            source = replace(source.rounded(slack), error=source.error + slack)
        spaces = self.solver.seeing(spaces, source, self.tol)
        if form.constant_null_space and form.symmetric and (form.fluxes or not source.is_zero):
            log_size, inflow, error = data_size(form, source)
            if abs(inflow) > max(self.tol / 10, 10 * error, 1e-13):
                raise no_solution(form.pde.sign * inflow * math.exp(min(log_size, 700)))
            if abs(inflow) > self.tol / 1e6:
                source = add([source, Separated.constant(-inflow, log_size)])
        return source, spaces

    def _centred(self, solution: Function, source: Separated) -> Function:
        """A floating problem's solution with zero mean. The system puts any part of the source
        that has no solution into the mean."""
        form = self.solver.form
        mean = solution.separated.integrated(form.box.space)
        size = math.copysign(math.exp(mean.log_norm), mean.mean())
        excess = size * self.solver.hierarchy.layout.anchor
        certain = abs(size) > 10 * solution.error_estimate * math.exp(solution.separated.log_norm)
        if certain and abs(excess) > self.tol * math.exp(data_size(form, source)[0]):
            raise no_solution(form.pde.sign * excess)
        return solution - Function.of(form.box, replace(mean, error=0.0))

    def _sharpened(
        self, fixed: Sensitivity, source: Separated, spaces: Sequence[Space]
    ) -> tuple[Separated, list[Space]]:
        """Approximate again, more closely, the data whose error is in the way."""
        solver, tol = self.solver, self.tol
        if fixed.rounding > tol / 4:
            near = (
                fixed.rounding > 1e-12 and solver.hierarchy.levels(spaces).fine.spectrum.lowest < 0
            )
            raise Stopped(RESONANCE if near else "float64 rounding allows no more. Loosen tol")
        if fixed.source > fixed.operator:
            name, error, asked = self.field.name, source.error, self.request.tol
            self.request = replace(self.request, tol=max(error * tol / fixed.source / 10, 1e-14))
            possible = error <= asked and self.request.tol < asked
        else:
            traces = (*solver.form.values, *solver.form.fluxes)
            name, asked = fixed.culprit, solver.data_tol
            error = max([solver.form.worst[0], *(trace.function.error for trace in traces)])
            wanted = max(min(error, asked) * tol / fixed.operator / 10, 1e-14)
            if possible := error <= 10 * asked and wanted < asked:
                solver.prepare(tol, wanted, self.deadline)
                spaces = solver.spaces
        if not possible:
            raise too_rough(name, error, self.deadline)
        return self._prepared(spaces)

    def _check_resonance(self, levels: Levels) -> bool:
        """Whether the eigenvalue nearest zero has settled away from it. A source that does not
        excite its mode would otherwise pass, with one solution of many."""
        form, spectrum = self.solver.form, levels.fine.spectrum
        if (
            not (form.separable and form.symmetric and form.pde.steady)
            or spectrum.lowest > spectrum.scale / 2
        ):
            return True
        if spectrum.gap <= max(4e-16 / min(self.tol, 1e-3), 1e-14) * spectrum.scale:
            raise Stopped(RESONANCE)
        return abs(levels.coarse.spectrum.gap - spectrum.gap) < spectrum.gap / 2

    def _check_progress(self, compared: Comparison, levels: Levels, estimates: list[float]) -> None:
        spectrum = levels.fine.spectrum
        indefinite = (
            spectrum.lowest < 0
            and self.solver.pde.steady
            and not self.solver.form.constant_null_space
        )
        hint = f"; or {RESONANCE}" if indefinite else ""
        if self.deadline.passed:
            raise Stopped(self.deadline.complaint + hint)
        if compared.obstacle:
            raise Stopped(compared.obstacle + hint)
        if min(estimates[-6:]) > 0.7 * min(estimates[:-6]):
            raise Stopped(STALLED + hint)
