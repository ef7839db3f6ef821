"""The lowest eigenvector of an operator train, by the alternating solver.

Each core solves a small eigenproblem in place of a linear system. The vectors that are known
already are lifted out of the way by a penalty.
"""

import math

import torch
from torch import Tensor

from tnpde.core.limits import Deadline
from tnpde.core.tensors.operators import Operator
from tnpde.core.tensors.pencils import KroneckerInverse
from tnpde.solver.galerkin.alternating import Frame, Sweeper, Term
from tnpde.solver.galerkin.local import LocalSystem, close

_SUBSPACE = 24


class EigenSweeper(Sweeper):
    """The equations' ``volume`` are the known vectors, ``contrast`` is the penalty on them, and
    ``floor`` about the gap of the spectrum. The residual is ``λ x - A x - penalty · Σ v vᵀ x``."""

    def _in_x(self, identity: Operator) -> list[Term]:
        self.shift = Term(0.0, identity, self.x.cores)
        return [self.shift, self.x]

    def _inverse(self, left: Frame, k: int, right: Frame) -> KroneckerInverse:
        inverse = KroneckerInverse(
            (left.pencils[k], self.pencils[k], right.pencils[k + 1]), 0.0, False
        )
        inverse.sums = inverse.sums - inverse.sums.min() + self.equations.floor
        return inverse

    def _solve(
        self, k: int, loads: list[Tensor], tol: float, deadline: Deadline
    ) -> tuple[Tensor, float]:
        """Davidson's method."""
        frame, start, penalty = self.solution, self.x.cores[k], self.equations.contrast or 0.0
        system = LocalSystem(frame.edges[k][-1], self.x.operator[k], frame.edges[k + 1][-1])
        known = [
            close(load, edge).flatten()
            for load, edge in zip(loads, frame.edges[k + 1], strict=False)
        ]
        lifted = torch.stack(known) if known else start.new_zeros(0, start.numel())
        precondition, count = self._inverse(frame, k, frame), min(_SUBSPACE, start.numel())
        basis, images = (start.new_empty(count, start.numel()) for _ in range(2))
        projected, basis[0], first = (
            start.new_zeros(count, count),
            start.flatten() / start.norm(),
            None,
        )
        for j in range(count):
            images[j] = (
                system(basis[j].view(start.shape)).flatten()
                + penalty * (lifted @ basis[j]) @ lifted
            )
            projected[j, : j + 1] = basis[: j + 1] @ images[j]
            value, weights = _lowest(projected[: j + 1, : j + 1])
            vector = weights @ basis[: j + 1]
            step = precondition(
                (weights @ images[: j + 1] - value * vector).view(start.shape)
            ).flatten()
            left = float(step.norm())
            first = first or left
            if left <= max(first / 30, tol / 30, 1e-15) or j == count - 1:
                break
            for _ in range(2):
                step = step - (basis[: j + 1] @ step) @ basis[: j + 1]
            if not step.norm() > 1e-8 * left:
                break
            basis[j + 1] = step / step.norm()
        self.shift.weight = value
        for term, overlap in zip(self.terms, (lifted @ vector).tolist(), strict=False):
            term.weight = -penalty * overlap
        return vector.view(start.shape), math.hypot(float(weights[1:].norm()), left)


def _lowest(lower: Tensor) -> tuple[float, Tensor]:
    """The lowest eigenpair from a lower triangle, with the sign of the first basis vector.

    Rough corrections have huge Rayleigh quotients, and ``eigh`` errs by ε times the largest. A
    step of inverse iteration restores the digits, since Cholesky's method is not so misled.
    """
    matrix = lower + lower.tril(-1).T
    values, vectors = torch.linalg.eigh(matrix)
    vector, margin = vectors[:, :1], 1e-13 * values.abs().max() + 1e-300
    factor, failed = torch.linalg.cholesky_ex(
        matrix - torch.diag((values[0] - margin).expand(len(matrix)))
    )
    if not failed and len(matrix) > 1:
        vector = torch.cholesky_solve(vector * margin, factor)
    vector = vector[:, 0] / vector.norm() * (1 if vector[0] >= 0 else -1)
    return float(vector @ matrix @ vector), vector
