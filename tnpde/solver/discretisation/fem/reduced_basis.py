"""The Galerkin method for random parameters, with a core for space that snapshots span."""

import math
from collections.abc import Iterator, Sequence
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
from tnpde.core.linalg.kronecker import Pencil
from tnpde.core.spaces.hp import DiscontinuousSpace
from tnpde.core.spaces.partition import Partition
from tnpde.core.tensors.modes import mode_vectors
from tnpde.core.tensors.mpo import Block, SparseCore
from tnpde.core.tensors.rounding import left_singular, rank_within, rounded
from tnpde.core.tensors.train import Train
from tnpde.solver.discretisation.fem.discrete import Discrete
from tnpde.solver.discretisation.fem.elements import Region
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
    with_outliers,
)
from tnpde.solver.discretisation.tensor.assembly import Label, site_matrix

_FIRST_SHARE = 0.1  # of the tolerance, for each of the reduced basis, the degrees and the ranks
_TIGHTENING = 5  # of that share, after each validation that fails


def pod_basis(inside: Region, snapshots: np.ndarray, tol: float) -> np.ndarray:
    """L2-orthonormal combinations of the snapshots that span them to ``tol``."""
    values = np.sqrt(inside.weights)[:, None] * (inside.jets[()] @ snapshots)
    vectors, sizes = left_singular(torch.from_numpy(values.T))
    count = rank_within(sizes**2, (max(tol, 1e-14) * sizes.norm()) ** 2)
    return snapshots @ (vectors / sizes)[:, :count].numpy()


class ReducedProblem:
    """An affine problem on the span of a ``basis`` that is zero where Dirichlet data are given."""

    def __init__(self, affine: AffineProblem, basis: np.ndarray, device: torch.device) -> None:
        self.affine, self.box, self.device = affine, affine.discrete.equation.box, device
        self.columns, self.free = np.c_[basis, affine.lifts], basis.shape[1]
        matrices = self.columns.T @ affine.applied(self.columns)
        sizes = np.linalg.norm(matrices, axis=(1, 2)) + 1e-300
        self._matrices = matrices[:, : self.free]
        self.matrices = torch.from_numpy(matrices / sizes[:, None, None]).to(device)
        self.weights = self._whole(combined(np.diag(sizes), affine.forms), len(sizes))
        self.load = self._whole(combined(affine.loads.T @ basis, affine.sources), self.free)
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

    def misfits(self, function: Function, y: np.ndarray) -> np.ndarray:
        """At many parameters, the squared distance of a function from the reduced problem's
        solutions, on a few nodes."""
        affine, inside, free = self.affine, self.affine.discrete.space.region(), self.free
        rows = np.linspace(0, len(inside.nodes) - 1, 200).astype(int)
        forms, sources, data = (
            coefficients_at(role, y).T for role in (affine.forms, affine.sources, affine.data)
        )
        loads, solutions = sources @ (affine.loads.T @ self.columns[:, :free]), []
        for form, load, lift in zip(forms, loads, data, strict=True):
            matrix = np.tensordot(form, self._matrices, 1)
            solutions.append(
                np.r_[np.linalg.solve(matrix[:, :free], load - matrix[:, free:] @ lift), lift]
            )
        exact = inside.jets[()][rows] @ self.columns @ np.transpose(solutions)
        return np.square(tabulated(function, inside.nodes[rows], y) - exact).sum(0)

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


def _spanning(affine: AffineProblem, tol: float, rng: np.random.Generator) -> np.ndarray:
    """A POD basis of solutions less their lifts, to which fresh ones add less than ``tol``."""
    discrete, rare, missed = affine.discrete, affine.rare, math.inf
    inside, snapshots = discrete.space.region(), np.empty((discrete.space.size, 0))
    basis = snapshots
    while missed > tol:
        discrete.factoriser.deadline.check()
        y = np.r_[discrete.draw(8 + snapshots.shape[1] // 4, rng), rare]
        solutions = discrete.solve(y)
        weights = with_outliers(solutions, len(y) - len(rare))
        fresh = (solutions - affine.lifts @ coefficients_at(affine.data, y)) * weights
        fresh[discrete.fixed] = 0
        if snapshots.size:
            rest = fresh - basis @ (basis.T @ (discrete.space.mass @ fresh))
            missed = math.sqrt(inside.squares(rest) / (inside.squares(solutions * weights) or 1.0))
        snapshots, rare = np.c_[snapshots, fresh], rare[:0]
        basis = pod_basis(inside, snapshots, tol / 5)
    return basis


def solve_reduced(discrete: Discrete, floor: Estimate, tol: float, context: Context) -> Function:
    """The solution for all the parameters, in a space whose error is ``floor``."""

    def attempts() -> Iterator[Attempt[Function]]:
        aim, rng = _FIRST_SHARE * tol, np.random.default_rng([context.seed, 2])
        while True:
            affine = AffineProblem(discrete, Request.within(context, aim / 3))
            reduced = ReducedProblem(affine, _spanning(affine, aim, rng), context.device)
            u, failure = reduced.solve(aim, context)
            points = validation_points(discrete, CHECKS, rng, partial(reduced.misfits, u))
            estimate = floor._replace(algebraic=FreshSolves(discrete, *points).error_of(u))
            size = f"rank {max(u.train.ranks)}"
            yield Attempt(
                u.with_estimate(estimate.total), estimate, failure, ROUGH_DEPENDENCE, size
            )
            aim /= _TIGHTENING

    return adapt(attempts(), tol, context, patience=1)
