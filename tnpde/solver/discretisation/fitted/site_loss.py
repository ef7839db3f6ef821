"""The PDE's loss as a function of one site's features, while the other cores are held."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tnpde.core.spaces import legendre
from tnpde.core.spaces.box import Face
from tnpde.core.spaces.features import Derivative, Features
from tnpde.core.spaces.grids import gauss_rule
from tnpde.core.spaces.partition import Partition, union
from tnpde.core.tensors.rounding import left_singular, rank_within

Stiffness = Callable[[np.ndarray], np.ndarray]  # the weight of a squared slope, along one axis


def ridge(tol: float) -> float:
    """The size below which a combination of unit features is not used. Scaled up to unit size,
    it would bring more rounding error than it removes error."""
    return min(max(tol / 15, 3e-11), 1e-6)


class SiteLoss:
    """The energy of a core ``v``, with the square completed: ``½ ‖v - (u + P⁻¹ r)‖²_P``.

    ``u`` is the present core, ``r`` its residual and ``P`` the site's part of the operator. Where
    that is not symmetric, this is the preconditioned residual. It is a linear least-squares
    problem for the head, whose rows are values and slopes at quadrature nodes.

    Parameters
    ----------
    partitions, columns
        ``u + P⁻¹ r`` for each pair of bond indices, in a product of Legendre bases.
    stiffnesses
        For each axis, the diffusion over the other sites' reaction. A parameter has None.
    faces
        Where the features vanish.
    tol : float
        The L2 error to aim for.
    pieces : int
        Into how many equal ones a single axis is cut, for more nodes.

    Attributes
    ----------
    nodes, spacings : Tensor (N, m)
        The nodes, and the distance to the next along each axis.
    """

    def __init__(
        self,
        partitions: Sequence[Partition],
        columns: Tensor,
        stiffnesses: Sequence[Stiffness | None],
        faces: Sequence[Face],
        tol: float,
        pieces: int = 1,
    ) -> None:
        self._again = partial(SiteLoss, partitions, columns, stiffnesses, faces, tol)
        self.dim, self.faces, self.tol = len(partitions), tuple(faces), tol
        self.law = partitions[0].law
        vectors, values = left_singular(columns.cpu())
        keep = rank_within(values**2, (tol / 10) ** 2)
        block = (vectors[:, :keep] * values[:keep]).view(*(part.size for part in partitions), keep)

        finer = [_oversampled(part, self.dim, tol, pieces) for part in partitions]
        self.nodes, weights = gauss_rule(*finer)
        gaps = np.meshgrid(*(np.gradient(part.rule[0]) for part in finer), indexing="ij")
        self.spacings = torch.from_numpy(np.stack(gaps, -1).reshape(-1, self.dim))
        if self.dim > 1:
            self.spacings = torch.full_like(self.spacings, float(self.spacings.max()))

        self.derivatives: list[Derivative] = [()]
        rows = [weights]
        for axis, stiffness in enumerate(stiffnesses):
            if stiffness is not None:
                self.derivatives.append((axis,))
                rows.append(weights * torch.from_numpy(stiffness(self.nodes[:, axis].numpy())))
        self._weights = torch.stack(rows).sqrt()[:, :, None]
        jets = [_sampled(block, partitions, finer, derivative) for derivative in self.derivatives]
        self.rows = self.weighted(torch.stack(jets))

    def for_size(self, size: int) -> SiteLoss:
        """The same loss on one axis, at enough nodes for so many features."""
        return self._again(pieces=size // 10)

    def weighted(self, jet: Tensor) -> Tensor:
        """The rows of functions whose ``derivatives`` at the nodes are given."""
        return (jet * self._weights).flatten(0, 1)

    def columns(self, features: Features) -> Tensor:
        return self.weighted(features.jet(self.nodes, self.derivatives))

    def fit(self, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The best head, under a slight ridge that keeps it within what float64 can sum.

        Returns an orthonormal basis of the columns, the residual and the head. The first two
        have the ridge's rows below the others.
        """
        norms = columns.norm(dim=0).clamp(min=1e-300)
        penalty = torch.diag(torch.full_like(norms, ridge(self.tol)))
        basis, factor = torch.linalg.qr(torch.cat([columns / norms, penalty]))
        rows = torch.nn.functional.pad(self.rows, (0, 0, 0, len(norms)))
        inner = basis.T @ rows
        head = torch.linalg.solve_triangular(factor, inner, upper=True) / norms[:, None]
        return basis, rows - basis @ inner, head

    def error(self, residual: Tensor) -> float:
        """The L2 norm of what a residual stands for, which is what ``tol`` bounds."""
        return float(residual[: len(self.nodes)].norm())

    def misfit(self, features: Features) -> float:
        """The L2 error that the best head leaves with these features."""
        return self.error(self.fit(self.columns(features))[1])


def _sampled(
    block: Tensor, partitions: Sequence[Partition], finer: Sequence[Partition], axes: Derivative
) -> Tensor:
    for axis, (part, fine) in enumerate(zip(partitions, finer, strict=True)):
        matrix = legendre.at_nodes(part, fine, int(axis in axes))
        block = torch.tensordot(matrix, block, ([1], [axis])).movedim(0, axis)
    return block.flatten(0, -2)


def _oversampled(part: Partition, dim: int, tol: float, pieces: int) -> Partition:
    """More nodes than coefficients, closing in on the kinks, so that no unit hides between them.

    A group takes one fixed rule. A steep unit would cross it at an angle, and could then be
    integrated only on a fine grid over the whole group.
    """
    if dim > 1:
        return Partition(degrees=(43 if dim == 2 else 14,))
    steps = 4.0 ** -np.arange(2, min(13, math.ceil(-math.log(tol, 4))))
    near = (np.array(part.corners)[:, None] + np.r_[-steps, steps]).ravel()
    near = np.r_[near, np.arange(1, pieces) / pieces]
    least = Partition(degrees=(0,) if len(part.degrees) > 4 else (48 // len(part.degrees),))
    finer = union(part, least, replace(Partition.at(near), corners=()))
    return finer.with_degrees(lambda degree: degree + degree // 2 + 10)
