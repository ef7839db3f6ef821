"""The lowest eigenvector of an operator train, by the alternating solver.

Each core solves a small eigenproblem in place of a linear system. The vectors that are known
already are lifted out of the way by a penalty.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg.lapack import dposv, dsyev
from torch import Tensor

from tnpde.core.context import Deadline
from tnpde.core.linalg.amen import AMEn, Site
from tnpde.core.linalg.environments import Environments, ResidualTerm
from tnpde.core.linalg.kronecker import KroneckerInverse
from tnpde.core.linalg.local import LocalSystem, joined
from tnpde.core.linalg.pencil import Pencil
from tnpde.core.tensors.mpo import MPO

_SUBSPACE, _REDUCTION, _UNDER = 16, 5, 2
_DIRECT = 2000  # entries of a core whose matrix may be factorised

_TYPICAL = 12.0  # gaps: about the energy of what truncation leaves out


class Pair(NamedTuple):
    """An eigenvalue and its vector, with the size of the last correction, which was not made, and
    of all those that were."""

    value: float
    vector: Tensor
    left: float
    change: float


class DMRG(AMEn):
    """The equations' ``volume`` are the known vectors, ``contrast`` is the penalty on them, and
    ``floor`` about the gap of the spectrum. The residual is ``λ x - A x - penalty · Σ v vᵀ x``."""

    fewest = 24  # a smaller basis is local already, and a factor would only delay its tail

    @property
    def unit(self) -> float | None:
        """The energy whose square root is an error of one, or None if errors are in L2."""
        return None

    def _in_x(self, identity: MPO) -> list[ResidualTerm]:
        self.shift = ResidualTerm(0.0, identity, self.x.cores)
        return [self.shift, self.x]

    def _positive(self, pencils: tuple[Pencil, Pencil, Pencil], floor: float) -> KroneckerInverse:
        inverse = KroneckerInverse(pencils, 0.0, False)
        inverse.sums = inverse.sums - inverse.sums.min() + floor
        return inverse

    @property
    def contrast(self) -> float:
        return 1.0

    def _inverse(
        self, left: Environments, k: int, site: Pencil, right: Environments
    ) -> KroneckerInverse:
        return self._positive((left.pencils[k], site, right.pencils[k + 1]), self.equations.floor)

    def _mean_field(self, system: LocalSystem, site: Tensor, core: Tensor) -> KroneckerInverse:
        """Each leg's operator with the other two averaged over the core, as in Hartree's method.
        Unlike the separable part, it knows the couplings within the blocks on either side."""
        legs = [core.movedim(leg, 0).flatten(1) / core.norm() for leg in range(3)]
        left, metric, right = (leg @ leg.T for leg in legs)
        before, after = (system.left * left).sum((1, 2)), (system.right * right).sum((1, 2))
        middle = torch.tensordot(site, metric, ([1, 2], [0, 1]))
        matrices = (
            torch.tensordot(middle @ after, system.left, 1),
            torch.tensordot(before, site @ after, 1),
            torch.tensordot(before @ middle, system.right, 1),
        )
        a, b, c = pencils = tuple(Pencil(matrix, rough=True) for matrix in matrices)
        lowest = (sorted(pencil.values.tolist())[:2] for pencil in pencils)
        gap = min(values[-1] - values[0] or math.inf for values in lowest)
        floor = self.equations.floor
        return self._positive((a, b, c), float(np.clip(gap / 2, floor / 30, floor)))

    def _solve(self, k: int, site: Site, tol: float, deadline: Deadline) -> tuple[Tensor, float]:
        system, core = self._system(k, site), site.core / site.core.norm()
        closed = list(map(joined, site.loads, self.solution.blocks[k + 1]))
        known = torch.stack([*closed, core])[:-1]
        small = len(self.pencils) == 2 and core.numel() <= _DIRECT
        pair = (self._directly if small else self._iteratively)(system, known.flatten(1), core, tol)
        self.shift.weight, result = pair.value, pair.vector.view(core.shape)
        for term, overlap in zip(
            self.terms, (known * result).sum((1, 2, 3)).tolist(), strict=False
        ):
            term.weight = -self.penalty * overlap
        return result, math.hypot(pair.change, pair.left)

    @property
    def penalty(self) -> float:
        return self.equations.contrast or 0.0

    def _directly(self, system: LocalSystem, known: Tensor, core: Tensor, tol: float) -> Pair:
        """With the shifted inverse itself. No product of one-axis operators is near a potential
        with valleys that cross, such as ``x² y²``."""
        matrix, start = system.dense(core.shape[1]) + self.penalty * known.T @ known, core.flatten()
        shift, margin = float(start @ matrix @ start), self.equations.floor / 10
        for _ in range(60):
            factor, failed = torch.linalg.cholesky_ex(
                matrix - torch.diag(0 * start + shift - margin)
            )
            if not failed:
                break
            margin *= 4

        def precondition(x: Tensor) -> Tensor:
            return torch.cholesky_solve(x[:, None], factor)[:, 0]

        return _davidson(matrix.mv, precondition, start, tol, self.unit)

    def _iteratively(self, system: LocalSystem, known: Tensor, core: Tensor, tol: float) -> Pair:
        def apply(x: Tensor) -> Tensor:
            image = system(x.view(core.shape)).flatten()
            return image + self.penalty * (known @ x) @ known if len(known) else image

        site = system.core.dense(torch.diag(core.new_ones(core.shape[1])))
        inverse = self._mean_field(system, site, core)
        return _davidson(
            apply, lambda x: inverse(x.view(core.shape)).flatten(), core.flatten(), tol, self.unit
        )


class EnergyDMRG(DMRG):
    """Sweeps for the eigenvalue alone. Errors are in the energy norm, with the gap as its unit, so
    that the eigenvalue errs by the gap times their square."""

    @property
    def unit(self) -> float:
        return 2 * self.equations.floor

    def _weighted(self, values: Tensor, energies: Tensor) -> np.ndarray:
        sizes, rises = torch.stack([values, energies]).cpu().numpy()
        return sizes**2 * (1 + abs(rises) / self.unit)

    def _site_weights(
        self, k: int, leading: Tensor, tol: float
    ) -> Callable[[Tensor, Tensor], np.ndarray]:
        # The other axes that a function is entangled with are excited by about as much as it is.
        quotients = self.pencils[k].quotients
        least = quotients(leading)
        return lambda values, vectors: self._weighted(values, 2 * (quotients(vectors) - least))

    def _bond_weights(
        self, k: int, site: Pencil, vectors: Tensor, values: Tensor, carry: Tensor, tol: float
    ) -> np.ndarray:
        left, right = self.solution.pencils[k : k + 2]
        block = vectors.reshape(len(left.values), len(site.values), -1)
        images = (left.stiffness @ block.flatten(1)).view(block.shape) + site.stiffness @ block
        rows = carry / carry.norm(dim=1, keepdim=True).clamp(min=1e-150)
        energies = (block * images).sum((0, 1)) + right.quotients(rows.T)
        return self._weighted(values, energies - energies[0])

    def _slack(self, budget: float) -> float:
        return math.sqrt(budget / _TYPICAL)


def _davidson(
    apply: Callable[[Tensor], Tensor],
    precondition: Callable[[Tensor], Tensor],
    start: Tensor,
    tol: float,
    unit: float | None = None,
) -> Pair:
    """Davidson's method, until the correction has fallen by a fixed factor or to half of
    ``tol``. Sizes are in L2, or in the energy norm with this ``unit``."""
    count, first = min(_SUBSPACE, len(start)), None
    basis, images = (start.new_empty(count, len(start)) for _ in range(2))
    matrix, basis[0] = np.zeros((count, count)), start / start.norm()
    for j in range(count):
        images[j], known = apply(basis[j]), basis[: j + 1]
        matrix[j, : j + 1] = matrix[: j + 1, j] = (known @ images[j]).tolist()
        value, weights = _lowest(matrix[: j + 1, : j + 1])
        vector = (mixture := start.new_tensor(weights)) @ known
        step = precondition(
            residual := torch.addmv(vector, images[: j + 1].T, mixture, beta=-value)
        )
        length = float(step.norm())
        left = length if unit is None else math.sqrt(abs(residual @ step) / unit)
        first = first or left
        if left <= max(first / _REDUCTION, tol / _UNDER, 1e-15) or j == count - 1:
            break
        for _ in range(2):
            step = torch.addmv(step, known.T, known @ step, alpha=-1)
        if not (fresh := float(step.norm())) > 1e-8 * length:
            break
        basis[j + 1] = step / fresh
    if unit is None:
        return Pair(value, vector, left, float((vector - basis[0]).norm()))
    # The fall of the eigenvalue, as a quadratic form of the change, which is free of cancellation.
    rest = weights[1:]
    fall = rest @ matrix[1 : j + 1, 1 : j + 1] @ rest - value * rest @ rest
    return Pair(value, vector, left, math.sqrt(abs(fall) / unit) / max(float(weights[0]), 0.1))


def _lowest(matrix: np.ndarray) -> tuple[float, np.ndarray]:
    """The lowest eigenpair, with the sign of the first basis vector.

    Rough corrections have huge Rayleigh quotients, and ``eigh`` errs by ε times the largest. A
    step of inverse iteration restores the digits, since Cholesky's method is not so misled.
    """
    values, vectors, _ = dsyev(matrix)
    vector, margin = vectors[:, 0], 1e-13 * abs(values).max() + 1e-300
    shifted = matrix - (values[0] - margin) * np.eye(len(matrix))
    _, better, failed = dposv(shifted, vector * margin)
    if not failed and len(matrix) > 1:
        vector = better
    vector = vector / math.copysign(np.linalg.norm(vector), vector[0])
    return float(vector @ matrix @ vector), vector
