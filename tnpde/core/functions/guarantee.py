"""The accuracy contract for what is read off a result.

``tol`` bounds an error in L2. A value or an integral must be within ``allowance(tol)`` of its
natural scale. Where the L2 bound already implies that, a reading costs nothing more. The others
are *doubted*: they are checked against what the solver left as ``Evidence``, and then stand, are
replaced by better values, or raise.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tnpde.core.adapt import Attempt, adapt
from tnpde.core.context import Context
from tnpde.core.estimate import Estimate
from tnpde.core.functions import typicality
from tnpde.core.functions.expansion import Expansion, Reading
from tnpde.core.limits import MIN_TOLERANCE, AccuracyError
from tnpde.core.spaces.laws import quantiles, shares

_PROBES = 96  # points that find the peak, and whether the two levels differ anywhere
_CHECKED = 4  # of a batch's doubted points, those whose defect speaks for the rest
_SINGULAR = 1e-2  # of the box: what counts as beside a face, an edge or a jump
_TIGHTER = 1e-2  # the factor on tol of each solve for a better reading
_DEEPEST = 32  # operations on a result, after which it stops referring to its operands


def allowance(tol: float) -> float:
    """The error that a reading may have, relative to its natural scale."""
    return min(100 * tol, 0.1)


@dataclass(frozen=True)
class Evidence:
    """What a solver knows about where its result errs. Each part is computed on demand.

    Attributes
    ----------
    companion
        The solution on the coarser level. Its difference shows the error of the space.
    defect
        The size of what truncation has cost a reading. Both levels may have lost the same part,
        so this comes from the residual. None says that nothing is known.
    exact
        A reading that is computed without truncation to a given error, and the error reached.
    peaks
        Points ``(N, d)`` at which the data have narrow features.
    """

    companion: Callable[[], Expansion] | None = None
    defect: Callable[[Reading, float], Tensor] | None = None
    exact: Callable[[Reading, float, Context], tuple[Tensor, float]] | None = None
    peaks: Callable[[], np.ndarray] | None = None


def untruncated(reading: Reading, scale: float) -> Tensor:
    """The defect of a result from which nothing was cut."""
    return reading.points.new_zeros(len(reading))


@dataclass(frozen=True)
class Verdict:
    """What was found of a result's readings, as plain data: what a file keeps of its guarantee."""

    tol: float
    values: bool  # whether those at its most special points were right
    integral: bool
    peaks: np.ndarray
    companion: Expansion | None  # only where the two levels differ by too much somewhere

    def defect(self, reading: Reading, scale: float) -> Tensor:
        right = self.integral if reading.averaged else self.values
        return reading.points.new_full((len(reading),), 0.0 if right else math.inf)

    def guarantee(self, expansion: Expansion) -> Solved:
        kept = self.companion
        evidence = Evidence(
            None if kept is None else lambda: kept, self.defect, None, lambda: self.peaks
        )
        return Solved(expansion, self.tol, evidence)


class Guarantee:
    """The readings of an expansion. Those of this base class are taken as they are."""

    tol: float | None = None
    depth = 0

    def __init__(self, expansion: Expansion) -> None:
        self.expansion = expansion

    def doubts(self, reading: Reading) -> np.ndarray:
        """For each point, a number that is positive if it is doubted, and the larger the more."""
        return np.zeros(len(reading))

    def better(self, reading: Reading, doubts: np.ndarray, refine: bool) -> Tensor | None:
        """Right values for doubted points, or None if the expansion's own are right."""

    def tighter(self, factor: float) -> Guarantee:
        """That of the same result to a smaller tolerance, or ``AccuracyError``."""
        return self

    @property
    def peaks(self) -> np.ndarray:
        return np.empty((0, self.expansion.box.dim))

    def read(self, reading: Reading, refine: bool = True) -> Tensor:
        """The values, or ``AccuracyError``. Gradients are those of the expansion."""
        values = self.expansion.read(reading)
        reading = replace(reading, points=reading.points.detach())
        if self.tol is None or not len(
            rows := np.flatnonzero((doubts := self.doubts(reading)) > 0)
        ):
            return values
        if (better := self.better(reading[rows], doubts[rows], refine)) is None:
            return values
        index = torch.from_numpy(rows).to(values.device)
        doubted = values[index]
        return values.index_copy(0, index, doubted - doubted.detach() + better.to(values))

    def stands(self, reading: Reading) -> bool:
        """Whether the expansion's own values are right."""
        try:
            return torch.equal(self.read(reading, refine=False), self.expansion.read(reading))
        except AccuracyError:
            return False

    def verdict(self) -> Verdict | None:
        if self.tol is None:
            return None
        expansion, box = self.expansion, self.expansion.box
        diagonal = quantiles(box.laws, np.repeat([[0.5], [0.2], [0.8]], box.dim, 1))
        points = expansion.train.log_weights.new_tensor(np.r_[self.peaks[:_CHECKED], diagonal])
        if type(expansion) is not Expansion:  # no point of a mesh is special
            points = points[:0]
        whole = Reading(
            points.new_zeros(1, box.dim),
            frozenset(range(box.dim)),
            expansion.log_measure(range(box.dim)),
        )
        values = all(self.stands(Reading(point)) for point in points.split(1) if len(point))
        return Verdict(
            self.tol, values, self.stands(whole), self.peaks, getattr(self, "differing", None)
        )


class Solved(Guarantee):
    """That of a verb's result. ``solve(tol, context)`` gives the guarantee of a tighter one."""

    tol: float

    def __init__(
        self,
        expansion: Expansion,
        tol: float,
        evidence: Evidence,
        context: Context | None = None,
        solve: Callable[[float, Context], Guarantee] | None = None,
    ) -> None:
        super().__init__(expansion)
        self.tol, self.allowed, self.evidence = tol, allowance(tol), evidence
        self.context, self._solve = context or Context(), solve
        self._tighter: dict[float, Guarantee | AccuracyError] = {}
        self._last: tuple[Reading, Tensor | None] | None = None

    @cached_property
    def _survey(self) -> tuple[np.ndarray, Tensor, Tensor]:
        """The data's peaks and the result's own; and probes with the values there."""
        expansion, box = self.expansion, self.expansion.box
        probes = expansion.probes(_PROBES, np.random.default_rng(0))
        peaks = probes[:0] if self.evidence.peaks is None else self.evidence.peaks()
        if type(expansion) is Expansion:
            probes = np.r_[probes, peaks, quantiles(box.laws, np.full((1, box.dim), 0.5))]
        points = expansion.train.log_weights.new_tensor(probes)
        values = expansion.at_unit(points)
        return np.r_[probes[[int(values.abs().argmax())]], peaks], points, values

    @property
    def peaks(self) -> np.ndarray:
        return self._survey[0]

    @cached_property
    def _log_peak(self) -> float:
        """A lower bound of ``log max |u|``."""
        return max(float(self._survey[2].abs().max().log()), self.expansion.separated.log_norm)

    @cached_property
    def _log_mass(self) -> float:
        """About a lower bound of the log of the mean of ``|u|``."""
        expansion = self.expansion
        if type(expansion) is Expansion:
            signed = expansion.separated.log_mass()
        else:
            signed = expansion.averaged(range(expansion.box.dim)).log_norm
        if self._log_error + math.log(expansion.volume) / 2 <= signed + math.log(self.allowed):
            return signed  # which is enough, and spares the survey
        return max(signed, 2 * expansion.separated.log_norm - self._log_peak)

    @cached_property
    def _log_error(self) -> float:
        return math.log(self.expansion.error + 1e-16) + self.expansion.separated.log_norm

    @cached_property
    def _companion(self) -> Expansion | None:
        return self.evidence.companion and self.evidence.companion()

    @cached_property
    def differing(self) -> Expansion | None:
        """The companion, if it comes near the allowance at any probe."""
        if self.evidence.companion is None:
            return None
        _, points, values = self._survey
        companion = self.evidence.companion()
        difference = float((companion.at_unit(points).to(values) - values).abs().max())
        return companion if difference > self.allowed / 10 * _exp(self._log_peak) else None

    def _scale(self, reading: Reading) -> float:
        return _exp((self._log_mass if reading.averaged else self._log_peak) + reading.log_scale)

    def _hidden(self, reading: Reading) -> np.ndarray:
        """For each point, the log of the bound on its error that L2 gives, over the allowance."""
        expansion, box = self.expansion, self.expansion.box
        if reading.averaged:  # by the Cauchy-Schwarz inequality
            excess = self._log_error + math.log(expansion.volume) / 2 - self._log_mass
        else:
            excess = self._log_error - self._log_peak
        excess -= math.log(self.allowed)
        live = [axis for axis in range(box.dim) if axis not in reading.averaged]
        if not live:
            return np.full(len(reading), excess)
        unit, laws = reading.points.cpu().double().numpy(), box.laws_of(live)
        logs = typicality.log_share(shares(laws, unit[:, live]), shares(laws, self.peaks[:, live]))
        if (special := excess > logs / 2).any():  # but no feature is finer than the space
            logs[special] = np.maximum(logs[special], -expansion.log_christoffel(unit[special]))
        return excess - logs / 2

    def _two_level(self, reading: Reading, companion: Expansion | None) -> np.ndarray:
        """The difference from the companion, as a share of the scale. The contract does not hold
        beside an edge or where jumps meet, since no space converges uniformly there."""
        if companion is None:
            return np.zeros(len(reading))
        values = self.expansion.read(reading)
        difference = (companion.read(reading).to(values) - values).abs().cpu().numpy()
        rows = np.flatnonzero(difference > self.allowed * self._scale(reading))
        if not reading.averaged:
            difference[rows[self._singular_directions(reading[rows]) > 1]] = 0
        return difference / self._scale(reading)

    def _singular_directions(self, reading: Reading) -> np.ndarray:
        return self.expansion.singular_directions(reading.points.cpu().double().numpy(), _SINGULAR)

    def doubts(self, reading: Reading) -> np.ndarray:
        if self.expansion.separated.is_zero or not len(reading):
            return np.zeros(len(reading))
        if not 1e-300 < self._scale(reading) < 1e300:  # then float64 cannot hold the reading
            return np.zeros(len(reading))
        doubts = self._hidden(reading)
        if not reading.averaged and self.differing is not None:
            doubts = np.maximum(
                doubts, 1e-9 * (self._two_level(reading, self.differing) > self.allowed)
            )
        return doubts

    def better(self, reading: Reading, doubts: np.ndarray, refine: bool) -> Tensor | None:
        last = self._last and self._last[0]
        if (
            last
            and last.averaged == reading.averaged
            and last.log_scale == reading.log_scale
            and torch.equal(last.points, reading.points)
        ):
            return self._last and self._last[1]
        context, scale = self.context.restarted(), self._scale(reading)
        try:
            with context.deadline.enforced():
                (values,) = adapt(
                    self._attempts(reading, doubts, scale, refine, context),
                    self.allowed,
                    context,
                    patience=2,
                )
        except AccuracyError as error:
            if (
                not reading.averaged
                and (doubts < 1e-8).all()
                and self._singular_directions(reading).all()
            ):
                return error.best and error.best[0]  # a layer that stays so thin is a jump
            raise self._refusal(reading, error) from None
        self._last = reading, values
        return values

    def _attempts(
        self, reading: Reading, doubts: np.ndarray, scale: float, refine: bool, context: Context
    ) -> Iterator[Attempt[tuple[Tensor | None]]]:
        """The expansion's own values; those without truncation; and those of tighter solves."""
        level: Guarantee = self
        most = np.argsort(-doubts)[:_CHECKED]
        special = reading[most[doubts[most] >= 1e-8]]
        while isinstance(level, Solved):
            evidence, values = (
                level.evidence,
                None if level is self else level.expansion.read(reading),
            )
            estimate = Estimate(
                float(level._two_level(reading, level._companion).max())
                * level._scale(reading)
                / scale,
                level._defect(special, scale, context) / scale if len(special) else 0.0,
            )
            # What can be had exactly for little is not left at the edge of the allowance.
            if evidence.exact and estimate.total > self.allowed / 10:
                exact, error = evidence.exact(reading, self.allowed / 10 * scale, context)
                scale = max(scale, float(exact.abs().max()))
                if error / scale < estimate.total:
                    values, estimate = exact, Estimate(error / scale)
            yield Attempt((values,), estimate, diagnosis="tighter solves did not settle it")
            if not refine:
                return
            level = level.tighter(_TIGHTER)

    def _defect(self, reading: Reading, scale: float, context: Context) -> float:
        evidence = self.evidence
        if evidence.defect is not None:
            return float(evidence.defect(reading, scale).abs().max())
        if evidence.exact is not None:
            exact, error = evidence.exact(reading, self.allowed / 10 * scale, context)
            return float((exact - self.expansion.read(reading).to(exact)).abs().max()) + error
        return math.inf

    def tighter(self, factor: float) -> Guarantee:
        if self._solve is None:
            raise AccuracyError(
                "This result cannot be refined, because it has no problem to solve again."
            )
        if self.tol <= MIN_TOLERANCE:
            raise AccuracyError("float64 rounding allows no tighter solve.")
        if factor not in self._tighter:
            context = self.context.restarted()
            try:
                with context.deadline.enforced():
                    self._tighter[factor] = self._solve(
                        max(factor * self.tol, MIN_TOLERANCE), context
                    )
            except AccuracyError as error:
                self._tighter[factor] = AccuracyError(f"In a tighter solve, {error.cause}.")
        if isinstance(result := self._tighter[factor], AccuracyError):
            raise result
        return result

    def _refusal(self, reading: Reading, error: AccuracyError) -> AccuracyError:
        what, scale = ("An integral", "∫|u|") if reading.averaged else ("A value", "max |u|")
        best = error.best and error.best[0]
        return AccuracyError(
            f"{what} of this result is not certain to {self.allowed:g} of {scale}. It depends on a "
            f"part of the solution that is too small in L2 for tol={self.tol:g} to cover, and "
            f"{error.cause}. Solve to a smaller tol, or on a domain that fits the solution more "
            f"closely.",
            self.expansion.read(reading) if best is None else best,
        )


class Derived(Guarantee):
    """That of ``operation(*operands)``, on expansions. ``rule`` computes a reading of it from the
    operands' ``inner`` reading, or gives None if the result's own may stand."""

    def __init__(
        self,
        operands: Sequence[Guarantee],
        operation: Callable[..., Expansion],
        rule: Rule,
        inner: Callable[[Reading], Reading] = lambda reading: reading,
    ) -> None:
        super().__init__(operation(*(operand.expansion for operand in operands)))
        self.operands, self.operation, self.rule, self.inner = operands, operation, rule, inner
        self.tol = max((operand.tol for operand in operands if operand.tol), default=None)
        self.depth = 1 + max(operand.depth for operand in operands)

    def settled(self) -> Guarantee:
        """This guarantee, or for a long chain of operations one that refers to no operands."""
        if self.tol is None or any(o.expansion.box != self.expansion.box for o in self.operands):
            return Guarantee(self.expansion)
        verdict = self.verdict() if self.depth > _DEEPEST else None
        return self if verdict is None else verdict.guarantee(self.expansion)

    @cached_property
    def peaks(self) -> np.ndarray:
        return np.concatenate([operand.peaks for operand in self.operands])[: 2 * _CHECKED]

    def doubts(self, reading: Reading) -> np.ndarray:
        return np.max([operand.doubts(self.inner(reading)) for operand in self.operands], 0)

    def better(self, reading: Reading, doubts: np.ndarray, refine: bool) -> Tensor | None:
        values = self.rule(self.inner(reading), self.operands, refine)
        assert self.tol is not None
        # Where rounding has lost nothing, the expansion's own bits stay.
        same = values is None or torch.allclose(
            self.expansion.read(reading).to(values), values, rtol=self.tol, atol=0
        )
        return None if same else values

    def tighter(self, factor: float) -> Guarantee:
        operands = [operand.tighter(factor) for operand in self.operands]
        return Derived(operands, self.operation, self.rule, self.inner)


Rule = Callable[[Reading, Sequence[Guarantee], bool], Tensor | None]


def _exp(log: float) -> float:
    return math.exp(min(log, 700.0))
