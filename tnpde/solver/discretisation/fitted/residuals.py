"""The weak residual of a block of solutions, site by site, against piecewise polynomials.

A network cannot show its own error: its Galerkin residual vanishes on all its features. So each
site's residual is also taken against a test space that sees the data, the faces and the layers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from copy import copy
from functools import cached_property, reduce

import torch
from torch import Tensor

from tnpde.core.functions.span import right_orthogonal
from tnpde.core.linalg.kronecker import KroneckerInverse
from tnpde.core.linalg.local import close
from tnpde.core.linalg.pencil import Pencil
from tnpde.core.spaces.basis import Basis
from tnpde.core.spaces.features import Combination, Derivative, Features
from tnpde.core.tensors.mpo import IDENTITY, MPO, SparseCore
from tnpde.core.tensors.plans import shared
from tnpde.core.tensors.rounding import triangle
from tnpde.core.tensors.train import Train, on_mode
from tnpde.solver.discretisation.fitted.heads import with_leg
from tnpde.solver.discretisation.tensor.assembly import Label, assemble, site_matrix
from tnpde.solver.discretisation.tensor.sweeps import equations
from tnpde.solver.discretisation.tensor.system import Load, System, site_pencil


class ProductBasis(Basis):
    """The products of some axes' free functions, as the test functions of their group."""

    def __init__(self, *factors: Basis) -> None:
        self.factors, self.dim = factors, len(factors)
        self.size = self.free = math.prod(factor.free for factor in factors)
        self.partitions = tuple(factor.partitions[0] for factor in factors)
        self.matrix = factors[0].matrix

    def values(self, x: Tensor) -> Tensor:
        return self.jet(x, [()])[0]

    def jet(self, x: Tensor, derivatives: Sequence[Derivative]) -> Tensor:
        orders = [[(0,) * axes.count(k) for axes in derivatives] for k in range(self.dim)]
        jets = [f.jet(x[:, [k]], orders[k])[..., : f.free] for k, f in enumerate(self.factors)]
        return reduce(lambda a, b: (a[..., None] * b[..., None, :]).flatten(2), jets)

    @cached_property
    def coefficients(self) -> Tensor:
        blocks = (factor.coefficients[:, : factor.free].contiguous() for factor in self.factors)
        return reduce(torch.kron, blocks).view(*(part.size for part in self.partitions), -1)


def overlaps(first: Sequence[Basis], second: Sequence[Basis]) -> list[Tensor]:
    """For each site, the inner products ``(m, n)`` of the functions of two bases."""
    mass = Label(None, ())
    return shared(lambda a, b: site_matrix(mass, a, b, a.matrix)[0, :, :, 0], first, second)


def _embedded(test: Basis, trial: Basis, mass: Tensor) -> tuple[Features, Tensor]:
    """The test functions that are nearest to the trial ones and have their boundary values, as
    features and as coefficients. What a network has beyond them is no part of its loss."""
    if test.dim > 1:
        return trial, mass
    for face, extension in test.extensions(0.0).items():
        mass = mass + extension @ (trial.trace(face) - test.trace(face) @ mass)
    return Combination(test, mass), mass


class _Term:
    """``weight · operator @ cores`` in a residual: in the trial bases for the environments, and in
    the test bases for the site between them."""

    def __init__(
        self, weight: float, inner: tuple[MPO, list[Tensor]], outer: tuple[MPO, list[Tensor]]
    ) -> None:
        self.weight, (self.operator, self.cores), self.outer = weight, inner, outer
        self.flipped = shared(SparseCore.flipped, self.operator)
        self.left = self.cores[0].new_ones(1, 1, 1)
        self.rights = [self.left]

    def from_right(self, k: int, test: Tensor) -> None:
        pushed = self.flipped[k].push(self.rights[-1], self.cores[k].transpose(0, 2), test.shape[1])
        self.rights.append(test.transpose(0, 2).flatten(0, 1).T @ pushed.flatten(1, 2))

    def from_left(self, k: int, test: Tensor) -> None:
        pushed = self.operator[k].push(self.left, self.cores[k], test.shape[1])
        self.left = test.flatten(0, 1).T @ pushed.flatten(1, 2)
        self.rights.pop()

    def at(self, k: int, size: int) -> Tensor:
        operator, cores = self.outer
        return self.weight * close(operator[k].push(self.left, cores[k], size), self.rights[-1])


def corrected_cores(
    trial: System, test: System, solution: Train, loads: Sequence[Train]
) -> list[tuple[Tensor, float]]:
    """For each site, ``u + P⁻¹ r`` as columns over its test basis, relative to the block's norm;
    and the reaction that the other sites add to it.

    ``solution`` is a block over all the trial functions, and the ``loads`` are blocks over
    the free test functions. ``P`` is the preconditioner of the sweeps.
    """
    cores, log_scale = right_orthogonal(solution)
    count, masses = cores[0].shape[1], overlaps(test.bases, trial.bases)
    free, tested = [count, *trial.free], [count, *test.free]
    embedded, embeddings = zip(*shared(_embedded, test.bases, trial.bases, masses), strict=True)
    mixed = assemble(trial.layout.pattern, test.bases, embedded, trial.like)
    mixed = [IDENTITY, *map(_with_mass, mixed, embeddings)]
    terms = [_Term(-1.0, ([IDENTITY, *trial.operator], list(cores)), (mixed, list(cores)))]
    identity = [IDENTITY] * len(cores)
    down = shared(lambda mass, a, b: mass[: a.free, : b.free].T, masses, test.bases, trial.bases)
    for load in loads:
        inner, (outer, log) = load.mapped([None, *down]).plain()[0], load.plain()
        terms.append(_Term(math.exp(log - log_scale), (identity, inner), (identity, outer)))

    sites, edge = with_leg(_whole_pencils(trial), count), Pencil(cores[0].new_zeros(1, 1))
    left, rights = edge, [edge]
    for k in range(len(cores) - 1, 0, -1):
        rights.append(rights[-1].extended(sites[k], cores[k].transpose(0, 2)))
        for term in terms:
            term.from_right(k, cores[k][:, : free[k]])

    settings, result, centre = equations(trial, Load([], None)), [], cores[0]
    for k in range(1, len(cores)):
        q, r = torch.linalg.qr(centre.flatten(0, 1))
        q, centre = q.unflatten(0, centre.shape[:2]), torch.tensordot(r, cores[k], 1)
        for term in terms:
            term.from_left(k - 1, q[:, : free[k - 1]])
        left, right = left.extended(sites[k - 1], q), rights[-k - 1]
        pencils = left, test.pencils[k - 1], right
        inverse = KroneckerInverse(pencils, settings.floor, settings.skew, exact=False)
        corrected = on_mode(embeddings[k - 1], centre).contiguous()
        corrected[:, : tested[k]] += inverse(reduce(torch.add, (t.at(k, tested[k]) for t in terms)))
        others = (centre * torch.tensordot(left.stiffness, centre, 1)).sum()
        others = others + (centre * (centre @ right.stiffness)).sum()
        result.append((triangle(corrected.transpose(0, 1).flatten(1)), float(others)))
    return result


def _with_mass(core: SparseCore, mass: Tensor) -> SparseCore:
    """Between two different bases, the identity blocks of an operator are their mass matrix."""
    blocks = []
    for block in core.blocks:
        width = block.rows.stop - block.rows.start
        for j in range(width if block.entry is None else 0):
            rows, columns = (slice(s.start + j, s.start + j + 1) for s in block[:2])
            blocks.append(block._replace(rows=rows, columns=columns, entry=mass[None, :, :, None]))
        blocks += [] if block.entry is None else [block]
    return SparseCore(core.left, core.right, tuple(blocks))


def _whole_pencils(system: System) -> list[Pencil]:
    """The separable part of the operator on all the functions, those with boundary values too."""

    def whole(pencil: Pencil, basis: Basis, group: tuple[int, ...]) -> Pencil:
        if basis.free == basis.size:
            return pencil
        basis = copy(basis)
        basis.free = basis.size
        return site_pencil([system.layout.axes[axis] for axis in group], basis)

    first = {id(pencil): group for pencil, group in zip(system.pencils, system.groups, strict=True)}
    return shared(whole, system.pencils, system.bases, [first[id(p)] for p in system.pencils])
