"""The rows of a PDE's Green's function on a box: its values at points for a grid's cardinal
functions.

For a sum of one-axis operators they are the exponential sum ``∫ Π_i (exp(-t L_i) φ_j)(x_i) dt``,
in any dimension. Otherwise a row is the adjoint solution for its point, or a column the solution
for its cardinal function. The spaces break at the grid's nodes, and are enriched until two levels
agree on some probes.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import count

import numpy as np
import torch
from torch import Tensor

from tnpde.core.adapt import Attempt, adapt
from tnpde.core.context import Context, check_time
from tnpde.core.estimate import SAFETY, Estimate
from tnpde.core.kernels.layer import Layer
from tnpde.core.kernels.source_grid import SourceGrid, overlaps
from tnpde.core.limits import MAX_BYTES, MAX_FEATURES, AccuracyError
from tnpde.core.linalg import amen
from tnpde.core.linalg.exponential_sums import TimeRule, density_for, flow
from tnpde.core.linalg.pencil import Pencil
from tnpde.core.spaces.features import Features
from tnpde.core.spaces.hp import MIN_WIDTH, FourierSpace, HpSpace
from tnpde.core.spaces.partition import Partition
from tnpde.core.spaces.space import NestedSpace
from tnpde.core.tensors.mpo import transposed
from tnpde.core.tensors.plans import shared
from tnpde.core.tensors.rounding import rounded
from tnpde.core.tensors.train import Train, on_mode
from tnpde.solver.discretisation.protocol import singular
from tnpde.solver.discretisation.tensor.hierarchy import Hierarchy
from tnpde.solver.discretisation.tensor.sweeps import equations, first_guess
from tnpde.solver.discretisation.tensor.system import Load, System

_ELEMENTS = 260  # of an axis; a finer grid shares them between its nodes
_PROBES = 8
_FLOWED = 2**24  # entries of the flows of some cardinal functions, at all times


def probes(grid: SourceGrid, seed: int) -> list[Tensor]:
    """Factors ``(B, n)`` of size one: the constant, and products that vary along a few axes,
    smoothly or from node to node."""
    rng, factors = np.random.default_rng(seed), []
    for n in grid.shape:
        rates, phases = rng.uniform(0, 8, (2, _PROBES, 1))
        values = np.cos(rates * np.linspace(0, 1, n) + phases)
        values[::2] = rng.choice([-1.0, 1.0], values[::2].shape)
        values[rng.random(_PROBES) > 3 / len(grid.shape)] = values[0] = 1
        factors.append(torch.from_numpy(values))
    return factors


def box_layer(
    hierarchy: Hierarchy, grid: SourceGrid, unit: Tensor, tol: float, context: Context
) -> Layer:
    """The layer for zero boundary data, at points ``(P, d)`` of the unit box."""
    return adapt(_attempts(hierarchy, grid, unit.to(context.device), tol, context), tol, context, 3)


def _attempts(
    hierarchy: Hierarchy, grid: SourceGrid, unit: Tensor, tol: float, context: Context
) -> Iterator[Attempt[Layer]]:
    """The estimate is for the coarser of two levels, so that is the one to return."""
    start, coarse, layer, before = hierarchy.start(tol), None, None, unit
    factors = [factor.to(unit) for factor in probes(grid, context.seed)]
    for effort in count():
        spaces = shared(partial(_space, effort=effort), start, grid.cardinals)
        if max(space.size for space in spaces) > MAX_FEATURES:
            raise AccuracyError(f"An axis reached the limit of {MAX_FEATURES:,} basis functions.")
        fine = _Rows(hierarchy.system(spaces), grid, unit, tol, context)
        finer, spectrum = fine.at_once(effort), fine.system.spectrum
        values = fine.responses(factors) if finer is None else finer(factors)
        if coarse is not None:
            # Points that are all on a Dirichlet face have no response of their own.
            scale = max(float(values.abs().max()), 1e-6 / (abs(spectrum.lowest) + spectrum.spacing))
            error = SAFETY * float((values - before).abs().max()) / scale
            if layer is None and error <= tol:  # its many solves wait for spaces that will serve
                layer = coarse.by_solves()
                error = SAFETY * float((values - layer(factors)).abs().max()) / scale
            cause = singular(hierarchy.form.equation) if error > 0.1 else None
            yield Attempt(layer, Estimate(error), diagnosis=cause)
        coarse, layer, before = fine, finer, values


def _space(start: NestedSpace, cardinals: Features, effort: int) -> HpSpace:
    """A first space, cut at the nodes. Each effort raises the degrees, and adds a layer of
    elements at the ends and the interfaces, where the solution is singular."""
    start = start.fallback if isinstance(start, FourierSpace) else start
    assert isinstance(start, HpSpace)
    base, nodes = start.partition, np.array(cardinals.partitions[0].breaks[1:-1])
    nodes = nodes[:: 1 + len(nodes) // _ELEMENTS]
    apart = abs(nodes[:, None] - base.breaks).min(1) > 1e-6
    breaks = np.sort(np.r_[base.breaks, nodes[apart]])
    cuts = [breaks[1:-1]]
    for point in (0.0, 1.0, *start.interfaces):
        neighbours = np.r_[breaks[breaks < point - 1e-6][-1:], breaks[breaks > point + 1e-6][:1]]
        shrunk = 0.2 ** np.arange(1, 1 + (1 + effort) * (1 + (0 < point < 1)))
        cuts.append(point + np.outer(neighbours - point, shrunk).ravel())
    partition = Partition.at(np.concatenate(cuts), gap=MIN_WIDTH)
    owners = base.locate(np.array(partition.breaks[:-1]) + partition.widths / 2)
    shares = np.array(base.degrees)[owners] * np.sqrt(partition.widths / base.widths[owners])
    degrees = np.ceil(shares.clip(min=4 if len(nodes) < 60 else 2.4) * 1.25 ** (effort + 1)).astype(
        int
    )
    return HpSpace(Partition(partition.breaks, tuple(degrees.tolist()), base.corners))


class _Rows:
    """The layer of one system."""

    def __init__(
        self, system: System, grid: SourceGrid, unit: Tensor, tol: float, context: Context
    ) -> None:
        self.system, self.grid, self.tol, self.context = system, grid, tol, context
        self.loads = shared(lambda b, c: overlaps(b, c)[: b.free], system.bases, grid.cardinals)
        distinct = [x.unique(return_inverse=True) for x in unit.T]
        self.index = torch.stack([index for _, index in distinct])
        self.rows = [
            basis.values(x[:, None])[:, : basis.free]
            for basis, (x, _) in zip(system.bases, distinct, strict=True)
        ]
        self.centred, self.sign = system.form.constant_null_space, system.form.equation.sign

    def at_once(self, effort: int) -> Layer | None:
        """The layer, unless it takes a solve for each row or column."""
        if len(self.rows) == 1:
            return self._direct()
        summed = self.system.form.separable and self.system.spectrum.decay
        return self._summed(effort) if summed else None

    def by_solves(self) -> Layer:
        shape, points = self.grid.shape, self.index.shape[1]
        if points <= math.prod(shape):
            return self._by_rows()
        _check_size(points * math.prod(shape))
        nodes = np.indices(shape).reshape(len(shape), -1)
        factors = [
            self.system.like.new_tensor(np.eye(n)[j]) for n, j in zip(shape, nodes, strict=True)
        ]
        return Layer.of_rows(self.responses(factors).T.unflatten(1, shape))

    def _direct(self) -> Layer:
        system, (rows,), (loads,) = self.system, self.rows, self.loads
        matrix = system.operator[0].dense(torch.diag(rows.new_ones(len(loads))))[0, :, :, 0]
        scale = (matrix.diagonal().abs() + system.spectrum.spacing).rsqrt()[:, None]
        columns = scale * torch.linalg.solve_ex(scale * matrix * scale.T, scale * loads).result
        rows = rows - system.means[0] if self.centred else rows
        return Layer.of_rows(self.sign * (rows @ columns)[self.index[0]])

    def _rule(self, effort: int) -> TimeRule:
        """Times before the first count as zero. They add no more than that time, and less for
        a source that is smooth between the nodes."""
        form, spectrum, tol = self.system.form, self.system.spectrum, self.tol
        finest = spectrum.spacing * sum(n**2 for n in self.grid.shape) + spectrum.decay
        first = max(tol / spectrum.decay, math.sqrt(tol / spectrum.decay / finest)) / 3 ** (
            1 + effort
        )
        last = (math.log(40 / tol) + 3 * form.box.dim) / spectrum.decay
        # A product of d factors falls from its plateau within a share 1 / log d of an octave.
        density = density_for(tol / 10) * (1 + math.log(form.box.dim) / 4) * 1.15**effort
        if not form.symmetric:
            density = math.ceil(density * 1.2**effort) + effort
        return TimeRule.between(first, last, density)

    def _summed(self, effort: int) -> Layer:
        system, rule = self.system, self._rule(effort)
        sizes = (len(rows) * n for rows, n in zip(self.rows, self.grid.shape, strict=True))
        _check_size(len(rule.values) * sum(sizes))
        cores: list[Tensor] = [system.like] * len(self.rows)
        logs, families = (
            system.like.new_tensor(rule.log_weights),
            dict[tuple[int, int], list[int]](),
        )
        for axis, pair in enumerate(zip(system.pencils, self.loads, strict=True)):
            families.setdefault((id(pair[0]), id(pair[1])), []).append(axis)
        for axes in families.values():
            pencil, loads, blocks = system.pencils[axes[0]], self.loads[axes[0]], []
            symmetric = not system.form.equation.has_advection
            for columns in loads.split(max(1, _FLOWED // (len(rule.values) * len(loads))), 1):
                check_time()
                flowed, log = flow(pencil, rule, columns, symmetric)
                blocks.append([(self.rows[axis] @ flowed).transpose(0, 1) for axis in axes])
            logs = logs + len(axes) * log
            for axis, parts in zip(axes, zip(*blocks, strict=True), strict=True):
                cores[axis] = torch.cat(parts, 2)
        weights = self.sign * torch.ones_like(logs)
        if self.centred:  # a last term takes off the mean, which no time damps
            cores = [
                torch.cat([core, (mean @ loads).expand(len(core), 1, -1)], 1)
                for core, mean, loads in zip(cores, system.means, self.loads, strict=True)
            ]
            total = logs.new_tensor(rule.log_weights).logsumexp(0, keepdim=True)
            logs, weights = torch.cat([logs, total]), torch.cat([weights, -weights[:1]])
        weights = weights.expand(self.index.shape[1], -1)[..., None]
        return Layer([c[:, :, None, :, None] for c in cores], weights, None, logs, self.index)

    def _solutions(self, loads: Iterator[Train], adjoint: bool) -> Iterator[Train]:
        system, context = self.system, self.context
        linear = equations(system, Load([], None))
        if adjoint and not system.form.symmetric:
            pencils = shared(lambda pencil: Pencil(pencil.stiffness.T, pencil.mass), linear.pencils)
            linear = replace(linear, operator=shared(transposed, linear.operator), pencils=pencils)
        limits = [context.rank_limit] * (len(system.bases) - 1)
        for load in map(rounded, loads):
            if not load.log_weights.isfinite().all():  # as for a point on a Dirichlet face
                yield load
                continue
            guess = first_guess(system, Load([load], None))
            train, error, failure = amen.solve(
                replace(linear, volume=[load]), guess, self.tol / 10, limits, context.deadline
            )
            if failure and error > self.tol:
                raise failure
            yield train

    def _by_rows(self) -> Layer:
        system, like = self.system, self.system.like
        mean = cache(lambda: Train.of([mean[..., None] for mean in system.means]).scaled(-1))

        def load(places: list[int]) -> Train:
            point = Train.of([r[k][None, :, None] for r, k in zip(self.rows, places, strict=True)])
            return Train.stack([point, mean()]) if self.centred else point

        trains, entries = [], 0
        for train in self._solutions(map(load, self.index.T.tolist()), adjoint=True):
            cores = (on_mode(m.T, c) for m, c in zip(self.loads, train.cores, strict=True))
            trains.append(rounded(Train(tuple(cores), train.log_weights), 1e-13))
            _check_size(entries := entries + sum(core.numel() for core in trains[-1].cores))
        whole = Train.stack(trains)
        weights = self.sign * like.new_ones(len(trains), 1, 1)
        return Layer([c[:, None] for c in whole.cores], weights, None, whole.log_weights[:, None])

    def responses(self, factors: list[Tensor]) -> Tensor:
        """The solutions ``(B, P)`` for products of one factor ``(B, n)`` an axis."""
        moments = (factor @ loads.T for factor, loads in zip(factors, self.loads, strict=True))
        loads = (Train.of([m[None, :, None] for m in load]) for load in zip(*moments, strict=True))
        rows = []
        for train in self._solutions(loads, adjoint=False):
            values = train.log_weights.exp()[:, None, None]
            for core, index in zip(train.mapped(self.rows).cores, self.index, strict=True):
                values = values @ core[0].transpose(0, 1)[index]
            mean = train.mapped(self.system.means).dense().sum() if self.centred else 0.0
            rows.append(values.flatten() - mean)
        return self.sign * torch.stack(rows)


def _check_size(entries: int) -> None:
    if 8 * entries > MAX_BYTES:
        raise AccuracyError(
            f"The layer needs {entries / 2**27:.3g} GiB or more, past the memory limit of "
            f"{MAX_BYTES / 2**30:g} GiB. Use fewer points or nodes, or loosen tol."
        )
