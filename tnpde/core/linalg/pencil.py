"""The small pencils ``(K_i, W_i)`` of a Kronecker sum ``Σ_i W ⊗ ⋯ ⊗ K_i ⊗ ⋯ ⊗ W``."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.linalg
import torch
from torch import Tensor
from torch.nn.functional import linear

from tnpde.core.tensors.rounding import svd

_NOISE = 0.1
_DEFECTIVE = 1e4  # a condition of eigenvectors. That of three legs leaves a few digits


class Similar(NamedTuple):
    """``vectors @ matrix @ inverse``, for a triangular matrix or the entries of a diagonal one."""

    matrix: Tensor
    vectors: Tensor
    inverse: Tensor


def _eye(like: Tensor) -> Tensor:
    return torch.diag(like.new_ones(len(like)))


class Pencil:
    """A stiffness matrix and a positive definite mass matrix, which None makes the identity.

    ``values`` and ``vectors`` diagonalise the mass and the symmetric part of the stiffness. No
    vectors means that they are diagonal as they stand. Those of a ``rough`` pencil have eight
    digits, which is enough for a preconditioner.
    """

    def __init__(
        self,
        stiffness: Tensor,
        mass: Tensor | None = None,
        rough: bool = False,
        eigenpairs: tuple[Tensor, Tensor | None] | None = None,
    ) -> None:
        self.stiffness, self.mass = stiffness, mass
        if eigenpairs is None:
            symmetric = (stiffness + stiffness.T).mul_(0.5)
            quick = _rough_eigenpairs(symmetric, mass) if rough else None
            eigenpairs = quick or _eigenpairs(symmetric, mass)
        self.values, self.vectors = eigenpairs

    def projected(self, basis: Tensor) -> Pencil:
        """The rough pencil on the span of some orthonormal columns."""
        mass = None if self.mass is None else basis.T @ (self.mass @ basis)
        return Pencil(basis.T @ (self.stiffness @ basis), mass, rough=True)

    @cached_property
    def energies(self) -> Tensor:
        """About the size of the stiffness on each function."""
        return self.stiffness.diagonal().abs()

    def quotients(self, columns: Tensor) -> Tensor:
        """The stiffness on each of some columns."""
        return (columns * (self.stiffness @ columns)).sum(0)

    @classmethod
    def diagonal(cls, values: Tensor) -> Pencil:
        return cls(torch.diag(values), eigenpairs=(values, None))

    def raised(self, amounts: Tensor) -> Pencil:
        """The pencil with these added to its ``values``."""
        duals = self.basis if self.mass is None else self.mass @ self.basis
        stiffness = self.stiffness + (duals * amounts) @ duals.T
        return Pencil(stiffness, self.mass, eigenpairs=(self.values + amounts, self.vectors))

    def diagonalised(self) -> Pencil:
        """A symmetric pencil in its own eigenvectors."""
        return self if self.vectors is None else Pencil.diagonal(self.values)

    @property
    def basis(self) -> Tensor:
        """The ``vectors``, though they be the identity."""
        return _eye(self.values) if self.vectors is None else self.vectors

    @property
    def ground(self) -> Tensor:
        """The vector of the lowest value."""
        return self.basis[:, self.values.argmin()]

    @cached_property
    def rotated(self) -> Tensor:
        """The whole stiffness in the basis of ``vectors``."""
        return (
            self.stiffness
            if self.vectors is None
            else self.vectors.T @ self.stiffness @ self.vectors
        )

    @cached_property
    def shift(self) -> float:
        """A number of the size of the lowest eigenvalues that makes them all positive."""
        return _shift(self.values)

    @cached_property
    def skewness(self) -> float:
        """The size of the skew part against the symmetric one, like a Péclet number."""
        scale = (self.values + self.shift).rsqrt()
        skew = (self.rotated - self.rotated.T) * scale * scale[:, None] / 2
        return float(skew.norm())

    def _inverse(self, matrix: Tensor) -> Tensor:
        """Of a matrix like ``rotated``, shifted. Its large entries are the ones that matter."""
        return torch.linalg.inv(matrix + self.shift * _eye(matrix)).cpu()

    @cached_property
    def schur(self) -> Similar:
        """The Schur form of ``rotated``."""
        eye = _eye(self.rotated)
        upper, unitary = (
            torch.from_numpy(m).to(eye.device)
            for m in scipy.linalg.schur(self._inverse(self.rotated).numpy(), output="complex")
        )
        upper.diagonal().add_(1e-16 * upper.diagonal().abs().max())
        upper = torch.linalg.solve_triangular(upper, eye + 0j, upper=True) - self.shift * eye
        return Similar(upper, unitary, unitary.mH)

    @cached_property
    def eigen(self) -> Similar | None:
        """Nearly the eigenvalues of ``rotated``, if their vectors are well conditioned. Those of a
        strong drift are not, but a little noise on the diffusion mends that."""
        roots, size = (self.values + self.shift).sqrt(), len(self.values)
        noise = roots.new_tensor(np.random.default_rng(0).standard_normal((size, size)) / size**0.5)
        for level in (0.0, _NOISE):
            matrix = self.rotated + level * noise * roots * roots[:, None]
            values, vectors = torch.linalg.eig(self._inverse(matrix))
            inverse, sizes = torch.linalg.inv_ex(vectors).inverse, values.abs()
            if inverse.abs().max() < min(_DEFECTIVE, 1e14 * sizes.min() / sizes.max()):
                parts = 1 / values - self.shift, vectors, inverse
                return Similar(*(part.to(roots.device) for part in parts))
        return None

    def extended(self, site: Pencil, core: Tensor) -> Pencil:
        """The Kronecker sum of this pencil and a site's, projected on the columns of a core."""

        def on_sides(left: Tensor | None, middle: Tensor | None) -> Tensor:
            return transformed(core, [left, middle]).reshape(core.shape[2], -1)

        rows = core.flatten(0, 1)
        stiffness = on_sides(self.stiffness, site.mass) + on_sides(self.mass, site.stiffness)
        plain = self.mass is None and site.mass is None
        mass = None if plain else (on_sides(self.mass, site.mass) @ rows).T
        return Pencil((stiffness @ rows).T, mass, rough=True)


class ShiftedPencil(Pencil):
    """``scale · base + offset``, for a symmetric pencil without a mass. It has the base's vectors,
    so a thousand of them cost no more than their values."""

    def __init__(self, base: Pencil, scale: float, offset: float) -> None:
        self._terms, self.mass = (base, scale, offset), None
        self.values, self.vectors = scale * base.values + offset, base.vectors

    @cached_property
    def stiffness(self) -> Tensor:  # type: ignore[override]
        base, scale, offset = self._terms
        return scale * base.stiffness + offset * _eye(base.stiffness)


def _shift(diagonal: Tensor) -> float:
    lowest = diagonal.sort().values[:3].tolist()
    return 2 * max(-lowest[0], 0.0) + (max(map(abs, lowest)) or 1.0)


def _rough_eigenpairs(matrix: Tensor, mass: Tensor | None) -> tuple[Tensor, Tensor] | None:
    """By ``eigh``, unless its error of ε times the largest eigenvalue would spoil the lowest."""
    if mass is not None:
        root = torch.linalg.cholesky_ex(mass).L
        inverse = torch.linalg.solve_triangular(root, _eye(mass), upper=False)
        matrix = inverse @ matrix @ inverse.T
    try:
        values, vectors = torch.linalg.eigh(matrix)
    except torch.linalg.LinAlgError:
        return None
    listed = values.tolist()
    if not listed[-1] <= 1e8 * max(map(abs, listed[:2])):
        return None
    return values, vectors if mass is None else inverse.T @ vectors


def _eigenpairs(matrix: Tensor, mass: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Eigenpairs whose lowest are accurate however large the highest are.

    ``eigh`` errs by ε times the largest eigenvalue. The Cholesky factor of a graded matrix is
    accurate row by row, and the singular values of its inverse put the low end on top.
    """
    diagonal = matrix.diagonal()
    shift = _shift(diagonal if mass is None else diagonal / mass.diagonal())
    if mass is None:
        scale = (diagonal + shift).rsqrt()
        if ((matrix - torch.diag(diagonal)) * scale * scale[:, None]).abs().max() < 1e-14:
            return diagonal, None
    weight = _eye(matrix) if mass is None else mass
    while torch.linalg.cholesky_ex(matrix + shift * weight).info and math.isfinite(shift):
        shift *= 4
    factor = torch.linalg.cholesky(matrix + 2 * shift * weight)
    root = weight if mass is None else torch.linalg.cholesky(mass)
    vectors = svd(torch.linalg.solve_triangular(factor, root, upper=False))[2].T
    if mass is not None:
        vectors = torch.linalg.solve_triangular(root.T, vectors, upper=True)
    return (vectors * (matrix @ vectors)).sum(0), vectors


def transformed(core: Tensor, matrices: Sequence[Tensor | None]) -> Tensor:
    """Apply one square matrix to each leg of a core."""
    shape = core.shape
    for size, matrix in zip(shape, matrices, strict=False):  # each turns the next leg to the front
        core = core.reshape(size, -1).T
        core = core if matrix is None else linear(core, matrix)
    return core.reshape(*shape[len(matrices) :], *shape[: len(matrices)])
