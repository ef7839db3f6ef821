"""The Galerkin method for random parameters, with a core for space that snapshots span."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tnpde.core.adapt import Attempt, adapt
from tnpde.core.context import Context
from tnpde.core.estimate import Estimate
from tnpde.core.fields.cross import Request
from tnpde.core.functions.function import Function
from tnpde.core.functions.grouping import Site
from tnpde.core.functions.on_mesh import indexed
from tnpde.core.functions.separated import Separated
from tnpde.core.functions.tables import tabulated
from tnpde.core.limits import AccuracyError
from tnpde.core.linalg import amen
from tnpde.core.linalg.pencil import Pencil
from tnpde.core.spaces.hp import DiscontinuousSpace
from tnpde.core.spaces.partition import Partition
from tnpde.core.tensors.modes import mode_vectors
from tnpde.core.tensors.mpo import Block, SparseCore
from tnpde.core.tensors.rounding import rounded
from tnpde.core.tensors.train import Train
from tnpde.solver.discretisation.fem.discrete import Discrete, in_pieces
from tnpde.solver.discretisation.fem.expansions import (
    AffineProblem,
    coefficients_at,
    combined,
)
from tnpde.solver.discretisation.fem.fresh_solves import (
    CHECKS,
    ROUGH_DEPENDENCE,
    FreshSolves,
    validation_points,
)
from tnpde.solver.discretisation.fem.snapshots import Projection, pod_basis, spanning
from tnpde.solver.discretisation.fem.sparse_grids import SparseInterpolant, leja_sequences
from tnpde.solver.discretisation.tensor.assembly import Label, site_matrix

_FIRST_SHARE = 0.1  # of the tolerance, for each of the reduced basis, the degrees and the ranks
_MANY_MODES = 50  # of the operator, beyond two for each parameter
_TIGHTENING = 5  # of that share, after each validation that fails


class ReducedProblem:
    """The Galerkin equations of a ``Projection``, for all the parameters at once."""

    def __init__(self, projection: Projection, device: torch.device) -> None:
        self.affine = affine = projection.affine
        self.box, self.device = affine.discrete.equation.box, device
        self.columns, self.free = projection.columns, projection.free
        matrices, basis = projection.matrices, self.columns[:, : self.free]
        sizes = np.linalg.norm(matrices, axis=(1, 2)) + 1e-300
        self.matrices = torch.from_numpy(matrices / sizes[:, None, None]).to(device)
        self.weights = self._whole(combined(np.diag(sizes), affine.forms), len(sizes))
        self.load = self._whole(combined(projection.loads, affine.sources), self.free)
        lifted = np.eye(self.columns.shape[1])[self.free :]
        self.lift = self._whole(combined(lifted, affine.data), self.columns.shape[1])
        mean = basis.T @ (affine.mean @ basis)
        self.pencil = Pencil(torch.from_numpy(mean).to(device))
        y = affine.discrete.draw(64, np.random.default_rng(0))
        sampled = np.tensordot(
            coefficients_at(affine.forms, y).T, matrices[:, : self.free, : self.free], 1
        )
        ratios = abs(np.linalg.eigvals(np.linalg.solve(mean, sampled)))
        self.contrast = float(ratios.max() / ratios.min())

    def _whole(self, function: Separated, size: int) -> Separated:
        whole = function.over([0, *self.box.random]).to(self.device)
        return whole.projected([Partition(degrees=(size - 1,)), *whole.partitions[1:]])

    def _operator(self, spaces: Sequence[DiscontinuousSpace]) -> list[SparseCore]:
        (first, *cores), log_scale = self.weights.train.plain()
        entries = [torch.tensordot(self.matrices, first[0], ([0], [0]))[None] * math.exp(log_scale)]
        for core, part, mesh in zip(cores, self.weights.partitions[1:], spaces, strict=True):
            label = Label(Site([part], [core[None]]), ())
            entries.append(site_matrix(label, mesh.features(), mesh.features(), core))
        ranks = self.weights.train.ranks
        return [
            SparseCore(r, s, (Block(slice(0, r), slice(0, s), 1.0, entry),))
            for r, s, entry in zip(ranks, ranks[1:], entries, strict=False)
        ]

    def _train(self, function: Separated, spaces: Sequence[DiscontinuousSpace]) -> Train:
        return function.projected([function.partitions[0], *(m.partition for m in spaces)]).train

    def solve(self, tol: float, context: Context) -> tuple[Function, AccuracyError | None]:
        """The solution, with degrees raised until the highest carry less than ``tol``; and the
        failure of the sweeps, if they stopped short."""
        laws, share = self.box.laws_of(self.box.random), tol / math.sqrt(len(self.box.random))
        spaces = [DiscontinuousSpace.first(law, 1) for law in laws]
        for data in (self.weights, self.load, self.lift):
            seen = zip(spaces, data.partitions[1:], mode_vectors(data.train)[1:], strict=True)
            spaces = [mesh.resolving({part: modes.cpu()}, share) for mesh, part, modes in seen]
        ones: Tensor = self.matrices.new_ones(1, self.free, 1) / self.pencil.values.abs().max()
        latest = self._whole(indexed(Train.of([ones]), (), ()), self.free)
        for inner in [max(tol, 1e-2), max(tol, 1e-4)] + [tol] * 30:
            richer = [mesh.enriched() for mesh in spaces]
            equations = amen.LinearSystem(
                self._operator(richer),
                [self.pencil, *(Pencil(ones.new_zeros(mesh.size, mesh.size)) for mesh in richer)],
                [] if self.load.is_zero else [self._train(self.load, richer)],
                None if self.lift.is_zero else self._train(self.lift, richer),
                floor=0.0,
                contrast=self.contrast,
                skew=self.pencil.skewness > 1,
            )
            guess, limits = self._train(latest, richer), [context.rank_limit] * len(laws)
            train, _, failure = amen.solve(equations, guess, inner, limits, context.deadline)
            latest = indexed(train, self.box.random, [mesh.partition for mesh in richer])
            whole = self._whole(latest, self.columns.shape[1]).train
            whole = whole if equations.lift is None else Train.stack([whole, equations.lift])
            whole = rounded(whole, tol / 2)
            before, indicators = spaces, zip(spaces, mode_vectors(whole)[1:], strict=True)
            spaces = [mesh.refined(modes.cpu(), share * inner / tol) for mesh, modes in indicators]
            if failure or (spaces == before and inner == tol):
                break
        weights = indexed(whole, self.box.random, latest.partitions[1:])
        return self.affine.discrete.space.function(self.box, self.columns, weights), failure


def _misfits(projection: Projection, function: Function, y: np.ndarray) -> np.ndarray:
    """At many parameters, the squared distance of a function from the reduced problem's solutions,
    on a few nodes."""
    inside = projection.affine.discrete.space.region()
    rows = np.linspace(0, len(inside.nodes) - 1, 200).astype(int)
    exact = inside.jets[()][rows] @ projection.columns @ projection.solve(y)
    return np.square(tabulated(function, inside.nodes[rows], y) - exact).sum(0)


def _interpolated(projection: Projection, tol: float, context: Context) -> Function | None:
    """The sparse interpolant of the reduced solutions, where that is likely to be the quicker.

    The sweeps cost the square of the number of modes. A coefficient that is far from affine, as a
    lognormal one, has many for each parameter, while a reduced solve hardly notices them.
    """
    discrete = projection.affine.discrete
    count = len(discrete.equation.box.random)
    if len(projection.matrices) <= _MANY_MODES + 2 * count:
        return None
    frame = pod_basis(discrete.space.region(), projection.columns, 1e-7)
    coordinates = frame.T @ (discrete.space.mass @ projection.columns)
    data, interpolant = in_pieces([*discrete.forms, *discrete.loads, *discrete.values]), None
    with suppress(AccuracyError):  # it may have run out of points, and yet be good enough
        sequences = leja_sequences(discrete, data, tol, context)
        interpolant = SparseInterpolant(
            discrete, sequences, lambda y: coordinates @ projection.solve(y), frame
        )
        interpolant.extend(tol, 0.0)
    context.deadline.check()
    return interpolant.function(tol / 2).to(context.device) if interpolant else None


def solve_reduced(discrete: Discrete, floor: Estimate, tol: float, context: Context) -> Function:
    """The solution for all the parameters, in a space whose error is ``floor``."""

    def attempts() -> Iterator[Attempt[Function]]:
        aim, rng = _FIRST_SHARE * tol, np.random.default_rng([context.seed, 2])

        def validated(u: Function, failure: AccuracyError | None = None) -> Attempt[Function]:
            points = validation_points(discrete, CHECKS, rng, partial(_misfits, projection, u))
            estimate = floor._replace(algebraic=FreshSolves(discrete, *points).error_of(u))
            size = f"rank {max(u.train.ranks)}"
            return Attempt(
                u.with_estimate(estimate.total), estimate, failure, ROUGH_DEPENDENCE, size
            )

        while True:
            affine = AffineProblem(discrete, Request.within(context, aim / 3))
            projection = Projection(affine, spanning(affine, aim, rng))
            u = _interpolated(projection, 3 * aim, context)
            if u is not None and (attempt := validated(u)).estimate.total <= tol:
                yield attempt
            else:
                yield validated(*ReducedProblem(projection, context.device).solve(aim, context))
            aim /= _TIGHTENING

    return adapt(attempts(), tol, context, patience=1)
