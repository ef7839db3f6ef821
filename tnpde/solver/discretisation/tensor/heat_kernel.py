"""The solution at one time by the heat kernel, for a separable operator that does not change.

``u(t) = ⊗ exp(-t L_i) u₀ + ∫ ⊗ exp(-τ L_i) g dτ``: an operator train of rank one applied to the
initial value, and a sum of such applied to the load. There are no steps in time.
"""

import math

from torch import Tensor

from tnpde.core.context import Context
from tnpde.core.fields.field import Field
from tnpde.core.functions.expansion import Reading
from tnpde.core.functions.function import Function
from tnpde.core.functions.separated import Separated
from tnpde.core.limits import AccuracyError
from tnpde.core.linalg.exponential_sums import TimeRule
from tnpde.core.linalg.pencil import Pencil
from tnpde.core.tensors.norms import log_norm
from tnpde.core.tensors.plans import shared
from tnpde.core.tensors.train import Train
from tnpde.solver.discretisation.tensor.boundary_sums import by_boundary_sums
from tnpde.solver.discretisation.tensor.levels import Comparison, Levels
from tnpde.solver.discretisation.tensor.linear import LinearSolve
from tnpde.solver.discretisation.tensor.problem import SeparatedEquation
from tnpde.solver.discretisation.tensor.readings import paired
from tnpde.solver.discretisation.tensor.system import System
from tnpde.solver.problems.weak_form import WeakForm

_ROUNDING = 1e-14  # of one axis's factor, once it is resolved and projected
_SKEW = 0.37  # any factor that no natural data undo
DECAYED = (
    "the solution has decayed or cancelled there, or a growing mode has magnified the rounding "
    "errors of its earlier values"
)


class TooLarge(Exception):
    """The sum would take more than the sweeps."""


def flows(form: WeakForm, source: Field) -> bool:
    """Whether the heat kernel serves a problem whose fields do not depend on time."""
    driven = not source.is_zero or form.fluxes or form.values
    return form.separable and (form.symmetric or not driven)


def _in_bases(levels: Levels, part: Comparison) -> Comparison:
    """A sum over the eigenfunctions of the sites, as one over all the basis functions."""
    coarse = part.summed_coarse
    assert coarse is not None
    return part._replace(
        function=levels.fine.function(levels.unrotated(part.function.train)),
        summed_coarse=lambda: levels.unrotated(coarse()),
    )


class Flow(LinearSolve):
    """Errors are relative to the solution's norm, or to ``exp(log_floor)`` if that is larger.
    Afterwards ``log_scale`` is the one that was taken."""

    def __init__(
        self,
        problem: SeparatedEquation,
        source: Field,
        initial: tuple[Field, Separated],
        time: float,
        log_floor: float,
        tol: float,
        context: Context,
    ) -> None:
        super().__init__(problem, source, tol, context)
        self.initial_field, self.initial = initial
        self.time = self.duration = time
        self.log_floor = log_floor
        self.log_scale = log_floor
        self._parts: list[Train] = []
        self._drowned = 0  # attempts in a row whose rounding errors alone exceed the tolerance

    def _is_zero(self) -> bool:
        return self.initial.is_zero and super()._is_zero()

    def _see_source(self) -> None:
        self.spaces = self.problem.seeing(self.spaces, self.initial, self.tol)
        super()._see_source()

    def _summed(self, levels: Levels, right: Train, times: TimeRule) -> Comparison:
        if (result := levels.summed(levels.rotated(right), times, self.tol)) is None:
            raise TooLarge
        return result

    def _duhamel(self, levels: Levels, load: Train) -> Comparison:
        spectrum, log_load = levels.fine.spectrum, log_norm(load)
        end = min(self.time, 40 / spectrum.lowest) if spectrum.lowest > 0 else self.time
        first = self.tol * end / 100
        count = 2 + int(math.log(1 / self.tol) / 3 - min(0, spectrum.lowest * end) / 4)
        for _ in range(4):
            times = TimeRule.until(end, first, count)
            result = self._summed(levels, load, times)
            error = times.error(spectrum.lowest, spectrum.highest, self.time)
            if (error := error * math.exp(min(log_load - result.log_norm, 300))) < self.tol / 10:
                break
            first, count = first * max(self.tol / error / 30, 1e-12), count + 1
        return result._replace(algebraic=result.algebraic + error)

    def _from_faces(self, levels: Levels) -> Comparison:
        """The same with Dirichlet data, over all the basis functions."""
        spectrum = levels.fine.spectrum
        end = min(self.time, 40 / spectrum.lowest) if spectrum.lowest > 0 else self.time
        least = 2 + int(math.log(1 / self.tol) / 4 - min(0, spectrum.lowest * end) / 4)
        for count in range(least, least + 6):
            times = TimeRule.until(end, min(end, 1 / spectrum.highest), count)
            error = times.error(spectrum.lowest, spectrum.highest, self.time, relative=True)
            if error < self.tol / 30:
                break
        if (result := by_boundary_sums(levels, self.source, times, error, self.tol)) is None:
            raise TooLarge
        return result

    def _rounding_growth(self, levels: Levels, start: Train, flowed: Function) -> float:
        """The log norm of what becomes of the start's rounding errors. They may lie in each axis's
        slowest mode, where the start itself has nothing."""

        def disturbed(core: Tensor, pencil: Pencil) -> Tensor:
            return core + _ROUNDING * core.norm(dim=2, keepdim=True) * pencil.ground[:, None]

        cores = shared(disturbed, start.cores, levels.fine.pencils)
        other = self._summed(levels, Train(tuple(cores), start.log_weights), TimeRule.at(self.time))
        return log_norm(Train.stack([other.function.train, flowed.train.scaled(-1)]))

    def _compare(self, latest: Function | None, sweep_tol: float) -> Comparison:
        levels, fine, parts = self.levels, self.levels.fine, []
        if not self.initial.is_zero:
            start = fine.free_part(fine.projected(self.initial))
            parts.append(self._summed(levels, start, TimeRule.at(self.time)))
        flowed = parts[0].function if parts else None
        if fine.form.values:
            parts = [*(_in_bases(levels, part) for part in parts), self._from_faces(levels)]
        elif volume := fine.volume(self.source):
            parts.append(self._duhamel(levels, Train.stack(volume)))
        train = Train.stack([part.function.train for part in parts])
        self._parts = [part.function.train for part in parts]
        self.log_scale = max(
            parts[0].log_norm if len(parts) == 1 else log_norm(train), self.log_floor
        )
        shares = [math.exp(min(part.log_norm - self.log_scale, 300)) for part in parts]
        difference = sum(share * part.difference for share, part in zip(shares, parts, strict=True))
        algebraic = sum(
            share * (part.algebraic + 1e-15) for share, part in zip(shares, parts, strict=True)
        )
        growth = self.initial.log_norm - fine.spectrum.lowest * self.time - self.log_scale
        if self.initial.error > 1e-12:
            algebraic += self.initial.error * math.exp(min(growth, 300))
        elif flowed is not None and growth > max(math.log(self.tol / 100 / _ROUNDING), 3):
            grown = self._rounding_growth(levels, start, flowed)
            algebraic += (rounding := math.exp(min(grown - self.log_scale, 300)))
            self._drowned = (self._drowned + 1) * (rounding > self.tol)

        def whole() -> Function:
            functions = (
                part.untruncated() if part.untruncated else part.function for part in parts
            )
            return fine.function(Train.stack([function.train for function in functions]))

        return Comparison(
            Function(fine.form.box, parts[0].function.features, train),
            self.log_scale,
            difference,
            algebraic,
            AccuracyError.because(DECAYED) if self._drowned > 2 else None,
            summed_coarse=lambda: Train.stack(
                [p.summed_coarse() for p in parts if p.summed_coarse]
            ),
            untruncated=whole if fine.form.values else None,
        )

    def _guide(self, latest: Function) -> Function:
        """The estimate adds the errors of the two parts. Where the data suit the initial value,
        their layers cancel in the solution, so the guide has them in another proportion."""
        if len(self._parts) < 2:
            return latest
        flowed, driven = self._parts
        return Function(latest.box, latest.features, Train.stack([flowed, driven.scaled(_SKEW)]))

    def _data(self) -> list[tuple[Field, Separated]]:
        return [*super()._data(), (self.initial_field, self.initial)]

    def _reads_exactly(self) -> bool:
        return True

    def _exact_reading(self, reading: Reading, system: System, effort: int) -> Tensor:
        start = [] if self.initial.is_zero else [system.projected(self.initial)]
        count = (
            2
            + effort
            + int(
                math.log(system.form.box.dim / self.tol) / 3
                - min(0, system.spectrum.lowest * self.time) / 4
            )
        )
        duhamel = TimeRule.until(self.time, min(self.time, 1 / system.spectrum.highest), count)
        flowed = paired(system, reading, TimeRule.at(self.time), start)
        return flowed + paired(system, reading, duhamel, system.volume(self.source))
