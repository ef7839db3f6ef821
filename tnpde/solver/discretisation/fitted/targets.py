"""What the features of one site have to span, as a weighted least-squares problem."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tnpde.core.functions.grouping import grouped
from tnpde.core.functions.separated import Separated
from tnpde.core.spaces import legendre
from tnpde.core.spaces.box import Face, Groups
from tnpde.core.spaces.features import Derivative, Features
from tnpde.core.spaces.grids import gauss_rule
from tnpde.core.spaces.partition import Partition, union
from tnpde.core.tensors.modes import mode_vectors
from tnpde.core.tensors.rounding import left_singular, rank_within, triangle
from tnpde.core.tensors.train import Train


def ridge(tol: float) -> float:
    """The size below which a combination of unit features is not used. Scaled up to unit size,
    it would bring more rounding error than it removes misfit."""
    return min(max(tol / 100, 3e-11), 1e-7)


class Target:
    """The mode vectors of some solutions on a group of axes, sampled for a fit to ``tol``.

    Gradients count beside values. A space that is cut to fit a few functions does not resolve the
    dual problem, so what it lacks in energy enters a Galerkin solution's L2 error at first order.

    Attributes
    ----------
    nodes : Tensor (N, m)
    spacings : Tensor (N, m)
        The distance between nodes along each axis, at each node.
    rows : Tensor
        The weighted values and gradients of the mode vectors, of norm about one.
    """

    def __init__(
        self, partitions: Sequence[Partition], columns: Tensor, faces: Sequence[Face], tol: float
    ):
        self.dim, self.faces, self.tol = len(partitions), tuple(faces), tol
        self.derivatives: list[Derivative] = [(), *((axis,) for axis in range(self.dim))]
        vectors, values = left_singular(columns)
        keep = rank_within(values**2, (tol / 10) ** 2)
        block = (vectors[:, :keep] * values[:keep]).view(*(part.size for part in partitions), keep)

        finer = [_oversampled(part, self.dim, tol) for part in partitions]
        self.nodes, weights = gauss_rule(*finer)
        spacings = np.meshgrid(*(part.rule[1] for part in finer), indexing="ij")
        self.spacings = torch.from_numpy(np.stack(spacings, -1).reshape(-1, self.dim))
        jets = []
        for derivative in self.derivatives:
            sampled = block
            for axis, (part, fine) in enumerate(zip(partitions, finer, strict=True)):
                matrix = legendre.evaluate(
                    part, torch.from_numpy(fine.rule[0]), int(axis in derivative)
                )
                sampled = torch.tensordot(matrix, sampled, ([1], [axis])).movedim(0, axis)
            jets.append(sampled.flatten(0, -2))
        jet = torch.stack(jets)
        energy = float((jet[1:].square().sum((0, 2)) * weights).sum())
        slope = 0.05 / math.sqrt(energy + 10)
        # A boundary value acts on the whole solution, however thin the element that holds it.
        at_face = (self.nodes == self.nodes.amin(0)) | (self.nodes == self.nodes.amax(0))
        heavier = weights * (1 + 0.05 * (at_face / self.spacings).sum(1))
        self._weights = torch.stack([heavier.sqrt(), *[slope * weights.sqrt()] * self.dim])[
            :, :, None
        ]
        self.rows = self.weighted(jet)
        if self.dim > 1:
            self.spacings = torch.full_like(self.spacings, float(self.spacings.max()))

    def weighted(self, jet: Tensor) -> Tensor:
        """The rows of functions whose ``derivatives`` at the nodes are given."""
        return (jet * self._weights).flatten(0, 1)

    def columns(self, features: Features) -> Tensor:
        return self.weighted(features.jet(self.nodes, self.derivatives))

    def fit(self, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Least squares with a slight ridge, which keeps the weights within what float64 can sum.

        Returns an orthonormal basis of the columns, the residual and the weights. The first two
        have the ridge's rows below the others.
        """
        norms = columns.norm(dim=0).clamp(min=1e-300)
        penalty = torch.diag(torch.full_like(norms, ridge(self.tol)))
        basis, factor = torch.linalg.qr(torch.cat([columns / norms, penalty]))
        rows = torch.nn.functional.pad(self.rows, (0, 0, 0, len(norms)))
        inner = basis.T @ rows
        weights = torch.linalg.solve_triangular(factor, inner, upper=True) / norms[:, None]
        return basis, rows - basis @ inner, weights

    def misfit(self, features: Features) -> float:
        return float(self.fit(self.columns(features))[1].norm())


def _oversampled(part: Partition, dim: int, tol: float) -> Partition:
    """More nodes than coefficients, closing in on the kinks, so that no fit hides between them.

    A group takes one fixed rule. A steep unit would cross it at an angle, and could then be
    integrated only on a fine grid over the whole group.
    """
    if dim > 1:
        return Partition(degrees=(43 if dim == 2 else 14,))
    steps = 4.0 ** -np.arange(2, min(13, math.ceil(-math.log(tol, 4))))
    near = (np.array(part.corners)[:, None] + np.r_[-steps, steps]).ravel()
    least = Partition(degrees=(0,) if len(part.degrees) > 4 else (48 // len(part.degrees),))
    return union(part, least, replace(Partition.at(near), corners=())).with_degrees(
        lambda p: 2 * p + 16
    )


def site_mode_vectors(
    solutions: Sequence[Separated], groups: Groups
) -> list[tuple[list[Partition], Tensor]]:
    """For each group: partitions, and columns in their product basis that span all the solutions
    there, each with its own relative weight."""
    split = [grouped(solution.to("cpu"), groups) for solution in solutions]
    partitions = [
        [union(*parts) for parts in zip(*(sites[k].partitions for sites, _ in split), strict=True)]
        for k in range(len(groups))
    ]
    columns: list[Tensor] = []
    for sites, log_weights in split:
        cores = tuple(
            site.coefficients(parts) for site, parts in zip(sites, partitions, strict=True)
        )
        modes = mode_vectors(Train(cores, log_weights))
        columns = [_joined(a, b) for a, b in zip(columns, modes, strict=True)] if columns else modes
    return list(zip(partitions, columns, strict=True))


def _joined(a: Tensor, b: Tensor) -> Tensor:
    vectors, values = left_singular(triangle(torch.cat([a, b], 1)))
    keep = rank_within(values**2, 1e-28)
    return vectors[:, :keep] * values[:keep]
