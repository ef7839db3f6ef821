"""The linear system for one core of a train."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy.linalg.lapack import dtrtrs
from torch import Tensor

from tnpde.core.context import Deadline
from tnpde.core.tensors.mpo import Block, Nodal, SparseCore, projected

_ALWAYS_DIRECT = 100, 300  # unknowns, for a solve to a few digits and to many
_DIRECT_IF_NEEDED = 5000


def close(pushed: Tensor, environment: Tensor) -> Tensor:
    """Join ``(S, a, n, s)`` to the edge ``(S, b, s)`` on its right, giving ``(a, n, b)``."""
    return joined(pushed.permute(1, 2, 0, 3), environment.transpose(0, 1))


def joined(carried: Tensor, environment: Tensor) -> Tensor:
    """The same in the orders ``(a, n, S, s)`` and ``(b, S, s)``."""
    a, n, *_ = carried.shape
    return (carried.reshape(a * n, -1) @ environment.flatten(1).T).view(a, n, -1)


class LocalSystem:
    """An operator core between the environments ``(R, a, r)`` that project the rest of it."""

    def __init__(self, left: Tensor, core: SparseCore, right: Tensor) -> None:
        self.left, self.core, self.right = left, core, right
        self._before, self._after = left.transpose(0, 1), right.transpose(0, 1)

    def __call__(self, x: Tensor) -> Tensor:
        return joined(self.core.carried(self._before, x, x.shape[1]), self._after)

    def parts(self, size: int) -> list[Tensor]:
        """The matrices of the three legs, for a site with so many functions. The site's have the
        shape ``(R, S, n, n)``."""
        site = self.core.dense(torch.diag(self.left.new_ones(size)))
        return [self.left, site.permute(0, 3, 1, 2), self.right]

    def dense(self, size: int) -> Tensor:
        return kronecker_matrix(*self.parts(size))

    def turned(self, bases: Sequence[Tensor], orthogonal: bool, dtype: torch.dtype) -> LocalSystem:
        """The system in a new basis for each leg, of which the site's may be ``orthogonal``."""
        first, middle, last = bases
        core, identity = self.core, torch.diag(middle.new_ones(len(middle)))
        if not orthogonal or any(isinstance(block.entry, Nodal) for block in core.blocks):
            whole = Block(slice(0, core.left), slice(0, core.right), 1.0, core.dense(identity))
            core = SparseCore(core.left, core.right, (whole,))
        core = projected(core, middle, middle).filled(lambda entry: entry.to(dtype))
        left, right = (
            (first.T @ self.left @ first).to(dtype),
            (last.T @ self.right @ last).to(dtype),
        )
        left, right = (side.transpose(0, 1).contiguous().transpose(0, 1) for side in (left, right))
        return LocalSystem(left, core.laid_out(identity.to(dtype), len(first) * len(last)), right)

    def solve(
        self,
        residual: Tensor,
        precondition: Callable[[Tensor], Tensor],
        reduction: float,
        floor: float,
        deadline: Deadline,
    ) -> tuple[Tensor, float]:
        """The correction for a residual, and an estimate of the error that it leaves.

        The preconditioned residual falls by ``reduction``, or to ``floor``.
        """
        if residual.numel() <= _ALWAYS_DIRECT[bool(reduction < 1e-3)]:
            return self._directly(residual), 0.0
        steps = self.most_steps(residual.numel())
        update, left = self.iterated(residual, precondition, reduction, floor, steps, deadline)
        return self.finished(residual, update, left, deadline)

    @staticmethod
    def most_steps(size: int) -> int:
        """Of GMRES: about as many as a factorisation costs, if one is affordable."""
        return 300 if size > _DIRECT_IF_NEEDED else int(np.clip(size**2 / 2e4, 10, 600))

    def iterated(
        self,
        residual: Tensor,
        precondition: Callable[[Tensor], Tensor],
        reduction: float,
        floor: float,
        steps: int,
        deadline: Deadline,
    ) -> tuple[Tensor, float]:
        """As ``solve``, by so many steps of GMRES."""
        start = precondition(residual)
        return gmres(lambda x: precondition(self(x)), start, reduction, floor, steps, deadline)

    def finished(
        self, residual: Tensor, update: Tensor, left: float, deadline: Deadline
    ) -> tuple[Tensor, float]:
        """What GMRES gave, unless it ``left`` an error and a factorisation is affordable."""
        if not left or residual.numel() > _DIRECT_IF_NEEDED or deadline.passed:
            return update, left
        return self._directly(residual), 0.0

    def _directly(self, residual: Tensor) -> Tensor:
        return factorised(self.dense(residual.shape[1]))(residual.reshape(1, -1)).view(
            residual.shape
        )


def kronecker_matrix(left: Tensor, site: Tensor, right: Tensor) -> Tensor:
    """``Σ left[ρ] ⊗ site[ρ, σ] ⊗ right[σ]``."""
    whole = torch.tensordot(left, site.permute(0, 2, 3, 1) @ right.flatten(1), ([0], [0]))
    (a, b), (m, n), (c, d) = left.shape[1:], site.shape[2:], right.shape[1:]
    return whole.view(a, b, m, n, c, d).permute(0, 2, 4, 1, 3, 5).reshape(a * m * c, -1)


def factorised(matrix: Tensor) -> Callable[[Tensor], Tensor]:
    """What solves with a graded matrix, for right sides in rows."""
    scale = matrix.abs().amax(1).rsqrt()  # for the pivoting's sake
    factors, pivots, _ = torch.linalg.lu_factor_ex((matrix * scale).mul_(scale[:, None]))
    return lambda rows: torch.linalg.lu_solve(factors, pivots, (rows * scale).T).T * scale


def gmres(
    apply: Callable[[Tensor], Tensor],
    right: Tensor,
    reduction: float,
    floor: float,
    steps: int,
    deadline: Deadline,
) -> tuple[Tensor, float]:
    """Solve ``apply(x) = right``. Returns x, and zero or else an estimate of its error."""
    first = float(right.norm())
    target = max(reduction * first, floor)
    if first <= floor:
        return right, 0.0
    steps = max(2, min(steps, 2**26 // right.numel()))
    basis = right.new_empty(steps + 1, right.numel())
    basis[0] = right.flatten() / first
    hessenberg = np.zeros((steps + 1, steps))
    null = np.ones(1)  # spans the left null space of the Hessenberg matrix
    for k in range(steps):
        vector = apply(basis[k].view(right.shape)).flatten()
        known, column = basis[: k + 1], hessenberg[: k + 2, k]
        for _ in range(2):
            parts = known @ vector
            vector = torch.addmv(vector, known.T, parts, alpha=-1)
            column[-1] = 0.0
            column += torch.cat([parts, torch.linalg.vector_norm(vector)[None]]).tolist()
            # Orthogonality is lost only by cancellation, and not in a few steps for a few digits.
            if column[-1] > np.linalg.norm(column) / 3 or (k <= 3 and reduction >= 1e-4):
                break
        height = max(hessenberg[k + 1, k], 1e-100)
        null = np.append(null, -(null @ hessenberg[: k + 1, k]) / height)
        left = first / np.linalg.norm(null)
        if not left > target or deadline.passed:
            break
        basis[k + 1] = vector / height
    q, r = np.linalg.qr(hessenberg[: k + 2, : k + 1])
    weights = right.new_tensor(dtrtrs(r, first * q[0])[0])
    update = (weights @ basis[: k + 1]).view(right.shape)
    return update, 0.0 if left <= target else float(left / reduction / 100)
