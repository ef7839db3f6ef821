"""Readings of a discrete solution by the adjoint, free of the truncation that L2 allows.

For a sum of one-axis operators, the adjoint solution of a value or a mean is
``z = ∫ ⊗ exp(-t L_iᵀ) ℓ_i dt``: a sum of products that needs no rounding. Paired with the load it
gives the reading exactly. For any other operator, the ``z`` of its separable part is paired with
the residual, which estimates what the reading lacks (the dual weighted residual).
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from tnpde.core.context import Context, check_time
from tnpde.core.functions.expansion import Reading
from tnpde.core.functions.separated import Separated
from tnpde.core.limits import MAX_FEATURES
from tnpde.core.linalg.exponential_sums import TimeRule, density_for, flow
from tnpde.core.linalg.pencil import Pencil
from tnpde.core.spaces.space import NestedSpace
from tnpde.core.tensors.mpo import MPO, applied
from tnpde.core.tensors.plans import shared
from tnpde.core.tensors.train import Train, log_sum, normalized
from tnpde.solver.discretisation.tensor.hierarchy import Hierarchy
from tnpde.solver.discretisation.tensor.system import Load, System

_CHUNK = 2**23  # entries of the state of a pairing, for all its times and some of its points
_ENRICHMENTS = 5  # of the spaces, for one exact reading


class Dual:
    """``⊗ exp(-t L_iᵀ) ℓ_i`` on the free functions, at each time of a rule for each point.

    ``tail`` holds a vector ``(T, n)`` for each time on a last site that takes no part in the flow.
    """

    def __init__(
        self, system: System, reading: Reading, rule: TimeRule, tail: Tensor | None = None
    ) -> None:
        self.system, self.rule, self.count, self.tail = system, rule, len(reading), tail
        self.logs = system.like.new_tensor(rule.log_weights)[:, None] + reading.log_scale
        self._sites: list[
            tuple[Tensor, Tensor]
        ] = []  # distinct vectors (T, n, U); each point's one
        known: dict[object, tuple[Tensor, Tensor]] = {}
        for axis, x in enumerate(reading.points.to(system.like).T):
            x, index = x.unique(return_inverse=True)
            pencil, basis, mean = system.pencils[axis], system.bases[axis], axis in reading.averaged
            if (key := (id(pencil), id(basis), mean or tuple(x.tolist()))) not in known:
                check_time()
                rows = system.means[axis].expand(len(x), -1) if mean else basis.values(x[:, None])
                known[key] = self._flowed(pencil, rows[:, : basis.free].T)
            vectors, logs = known[key]
            self._sites.append((vectors, index))
            self.logs = self.logs + logs[:, None]
        if tail is not None:
            self._sites.append((tail[:, :, None], torch.zeros_like(index)))

    def _flowed(self, pencil: Pencil, columns: Tensor) -> tuple[Tensor, Tensor]:
        drifts = self.system.form.equation.has_advection and pencil.stiffness.any()
        if not drifts or pencil.mass is not None:
            return flow(pencil, self.rule, columns, symmetric=True)
        return flow(Pencil(pencil.stiffness.T), self.rule, columns, symmetric=False)

    def of(self, train: Train) -> Tensor:
        """The pairing with a train, summed over the times: one number for each point."""

        def table(vectors: Tensor, core: Tensor) -> Tensor:
            return torch.einsum("tnu,krns->tukrs", vectors, core[:, :, : vectors.shape[1]])

        state = self.logs.new_ones(len(self.logs), self.count, train.terms, 1)
        logs, last = self.logs[:, :, None] + train.log_weights, None
        for (vectors, index), core in zip(self._sites, train.cores, strict=True):
            if last != (last := (id(vectors), id(core))):
                check_time()
                matrices = table(vectors, core)
            state, log = normalized((state[..., None] * matrices[:, index]).sum(3), keep=3)
            logs = logs + log
        return _total(state[..., 0].transpose(0, 1).flatten(1), logs.transpose(0, 1).flatten(1))

    def of_product(self, operator: MPO, train: Train) -> Tensor:
        """The pairing with an operator times a train of one term, which is never formed."""
        (cores, log_scale), times = train.plain(), len(self.logs)
        state, logs = self.logs.new_ones(1, times * self.count, 1), self.logs + log_scale
        for (vectors, index), block, core in zip(self._sites, operator, cores, strict=True):
            check_time()
            rows = vectors[:, :, index].mT.flatten(0, 1)
            state = torch.einsum("pbns,bn->bps", block.push(state, core, rows.shape[1]), rows)
            state, log = normalized(state)
            state, logs = state.transpose(0, 1), logs + log.view(times, -1)
        return _total(state.view(times, -1).T, logs.T)

    def of_residual(self, volume: Iterable[Train], solution: Train) -> Tensor:
        return sum(map(self.of, volume), -self.of_product(self.system.operator, solution))


def _total(values: Tensor, logs: Tensor) -> Tensor:
    mantissa, log = log_sum(values, logs)
    return mantissa * log.exp()


def resolvent_rule(system: System, tol: float, density: float) -> TimeRule:
    """The times of ``L⁻¹``, on to where the slowest mode has decayed at its peak and not only in
    L2. An operator that does not decay is shifted until it does."""
    spectrum, dim = system.spectrum, system.form.box.dim
    shift = 0.0 if spectrum.decay else min(spectrum.spacing, spectrum.highest) - spectrum.lowest
    last = (math.log(4 / tol) + 3 * dim) / (spectrum.decay or spectrum.lowest + shift)
    rule = TimeRule.between(math.sqrt(tol) / spectrum.highest, last, math.ceil(density))
    return TimeRule(rule.values, rule.log_weights - shift * rule.values, rule.octaves)


def defect(system: System, load: Load, solution: Train, reading: Reading) -> Tensor:
    """About what a reading of a train lacks of that of the discrete solution."""
    rule = resolvent_rule(system, 1e-2, 1 + (not system.form.symmetric))
    return Dual(system, reading, rule).of_residual(load.volume, solution)


def chunks(reading: Reading, system: System, rule: TimeRule, train: Train) -> list[Reading]:
    """A reading in parts whose pairings with a train fit the memory."""
    width = max(train.terms * max(train.ranks) ** 2, 1)
    distinct = sum(len(x.unique()) for x in reading.points.T) * max(system.free)
    parts = math.ceil(len(rule.values) * max(len(reading) * width, distinct / 8) / _CHUNK)
    return [
        reading[rows] for rows in np.array_split(np.arange(len(reading)), min(parts, len(reading)))
    ]


def paired(system: System, reading: Reading, rule: TimeRule, trains: Sequence[Train]) -> Tensor:
    """``⟨z, Σ trains⟩`` for each point of a reading."""
    if not trains:
        return system.like.new_zeros(len(reading))
    widest = max(trains, key=lambda train: train.terms * max(train.ranks) ** 2)
    duals = (Dual(system, part, rule) for part in chunks(reading, system, rule, widest))
    return torch.cat([torch.stack(list(map(dual.of, trains))).sum(0) for dual in duals])


def steady_reading(
    system: System, source: Separated, reading: Reading, tol: float, effort: int
) -> Tensor:
    """The reading of the discrete solution, for a sum of one-axis operators."""
    (volume, lift), form = system.load(source), system.form
    # A product of d factors falls from its plateau within a share 1 / log d of an octave.
    density = density_for(tol) * (1 + math.log(form.box.dim) / 2) * (1 + 0.3 * effort)
    rule = resolvent_rule(system, tol, density * (1 if form.symmetric else 1.5**effort))
    if lift is None:
        return paired(system, reading, rule, volume)
    lifted = applied(system.operator, lift).scaled(-1)
    return paired(system, reading, rule, [*volume, lifted]) + system.function(lift).expansion.read(
        reading
    )


def settled(
    read: Callable[[System, int], Tensor],
    hierarchy: Hierarchy,
    spaces: Sequence[NestedSpace],
    error: float,
    context: Context,
) -> tuple[Tensor, float]:
    """``read(system, effort)`` in ever richer spaces and rules, until two agree to ``error``."""
    values, difference = read(hierarchy.system(spaces), 0), math.inf
    for effort in range(1, _ENRICHMENTS + 1):
        spaces = shared(lambda space: space.enriched(), spaces)
        before, values = values, read(hierarchy.system(spaces), effort)
        difference = float((values - before).abs().max().nan_to_num(math.inf))
        if (
            difference <= error
            or context.deadline.passed
            or max(s.size for s in spaces) > MAX_FEATURES / 2
        ):
            break
    return values, difference
