"""The terms of a residual, and their projections on the cores to either side of a site."""

from collections.abc import Sequence

from torch import Tensor

from tnpde.core.linalg.pencil import Pencil
from tnpde.core.tensors.mpo import MPO, SparseCore
from tnpde.core.tensors.plans import shared


class ResidualTerm:
    """``weight · operator @ cores`` in the residual, as the current sweep's direction sees it."""

    def __init__(self, weight: float, operator: MPO, cores: list[Tensor]) -> None:
        self.weight, self.operator, self.cores = weight, list(operator), cores
        self._mirror = shared(SparseCore.flipped, operator)[::-1]

    def flip(self) -> None:
        self.operator, self._mirror = self._mirror, self.operator
        self.cores = shared(lambda core: core.transpose(0, 2).contiguous(), self.cores[::-1])


class Environments:
    """The projections ``(a, R, r)`` of every term, and the pencils of the separable part, on a
    train's orthonormal cores.

    Bonds up to the current site hold what lies to their left, and the others what lies right. What
    is *carried* over a site has the shape ``(a, n, S, s)``.
    """

    def __init__(self, terms: list[ResidualTerm], like: Tensor) -> None:
        self.terms, bonds = terms, len(terms[0].cores) + 1
        self.blocks = [[like.new_ones(1, 1, 1)] * len(terms)] * bonds
        self.pencils = [Pencil(like.new_zeros(1, 1))] * bonds

    def carried(self, k: int, terms: range, size: int) -> list[Tensor]:
        """Some terms, carried over site ``k`` as they stand."""
        parts = ((self.terms[j], self.blocks[k][j]) for j in terms)
        return [term.operator[k].carried(block, term.cores[k], size) for term, block in parts]

    def closed(self, k: int, carried: Sequence[Tensor], carry: Tensor | None = None) -> Tensor:
        """The sum of the first terms, with this environment on the right of site ``k``. The matrix
        ``carry`` follows the core of the terms that are in the unknown."""
        (a, n, *_), blocks = carried[0].shape, self.blocks[k + 1]
        total = carried[0].new_zeros(a * n, blocks[0].shape[0])
        for term, part, block in zip(self.terms, carried, blocks, strict=False):
            if carry is not None and term.cores is self.terms[-1].cores:
                block = block @ carry.T
            total.addmm_(part.reshape(a * n, -1), block.flatten(1).T, alpha=term.weight)
        return total.view(a, n, -1)

    def advance(self, k: int, core: Tensor, carried: Sequence[Tensor], site: Pencil) -> None:
        self.blocks[k + 1] = [tested(core, part) for part in carried]
        self.pencils[k + 1] = self.pencils[k].extended(site, core)

    def flip(self) -> None:
        self.blocks.reverse()
        self.pencils.reverse()


def tested(core: Tensor, carried: Tensor) -> Tensor:
    """``(a, n, b), (a, n, S, s) -> (b, S, s)``."""
    a, n, width, s = carried.shape
    return (core.reshape(a * n, -1).T @ carried.reshape(a * n, width * s)).view(-1, width, s)


def in_basis(basis: Tensor | None, block: Tensor) -> Tensor:
    """The components of ``(a, n, ...)`` along orthonormal columns ``(n, m)``, or None for all."""
    if basis is None:
        return block
    moved = block.transpose(0, 1)
    return (basis.T @ moved.flatten(1)).view(-1, *moved.shape[1:]).transpose(0, 1).contiguous()
