"""The alternating solver for operators that are far from any Kronecker sum."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tnpde.core.context import Deadline
from tnpde.core.linalg.amen import AMEn, Site
from tnpde.core.linalg.block_jacobi import BlockJacobi
from tnpde.core.linalg.local import LocalSystem

_PAIRED = 900  # the largest matrix whose eigenvectors may pay
_STEP_COST = 100  # of GMRES for each unknown, where those of order n cost n³
_DEFECTIVE = 1e10  # a condition of eigenvectors, past which they are of no use


class Sylvester:
    """The inverse of the nearest ``L ⊗ I + I ⊗ M`` to a local system, where ``M`` acts on the site
    and its narrower bond together.

    It holds a drift that turns one of those two into the other, as position and velocity do. The
    eigenvalues are kept ``floor`` away from zero. It is not ``reliable`` if either is defective.
    """

    def __init__(self, system: LocalSystem, shape: torch.Size, floor: float) -> None:
        (wide, site, narrow), self.flipped = system.parts(shape[1]), shape[0] < shape[2]
        if self.flipped:
            wide, narrow, site = narrow, wide, site.transpose(0, 1)
        means = [part.diagonal(0, -2, -1).mean(-1) for part in (wide, site, narrow)]
        weights = means[1] @ means[2]
        pair = torch.einsum("r,rsij,sab->iajb", means[0], site, narrow).flatten(2).flatten(0, 1)
        (a, left), (b, right) = map(torch.linalg.eig, (torch.tensordot(weights, wide, 1), pair))
        sums = a[:, None] + b - means[0] @ weights
        self.values = torch.where(sums.abs() < floor, floor, sums)
        self.back = left, right.T
        self.into = [torch.linalg.inv_ex(vectors).inverse for vectors in self.back]
        self.reliable = bool(self.into[0].abs().max() * self.into[1].abs().max() < _DEFECTIVE)

    def __call__(self, core: Tensor) -> Tensor:
        core = core.transpose(0, 2) if self.flipped else core
        modes = self.into[0] @ core.flatten(1).to(self.values.dtype) @ self.into[1] / self.values
        result = (self.back[0] @ modes @ self.back[1]).real.view(core.shape)
        return (result.transpose(0, 2) if self.flipped else result).contiguous()


class BlockSweeps(AMEn):
    """The last ``heads`` sites are those of the components and the stages."""

    def __init__(self, *arguments: Any, heads: int) -> None:
        super().__init__(*arguments)
        self.heads = heads

    def _solve(self, k: int, site: Site, tol: float, deadline: Deadline) -> tuple[Tensor, float]:
        system, core, residual = self._system(k, site), site.core, site.residual
        if residual is None:
            residual = self.solution.closed(k, site.loads) - system(core)
        position = k if self.mirrored else len(self.pencils) - 1 - k
        leg = 1 if not self.heads or position < self.heads else 0 if self.mirrored else 2
        sides = self.solution.pencils[k : k + 2]
        inverse = BlockJacobi(system, (sides[0], site.pencil, sides[1]), [leg])
        floor = max(0.3 * tol / self.contrast, 1e-16) * float(core.norm())
        update, left = self._corrected(system, residual, inverse, floor, deadline)
        core = core + update
        step, size = torch.stack([update.norm(), core.norm()]).tolist()
        return core, (step + left) / (size or 1.0)

    def _corrected(
        self,
        system: LocalSystem,
        residual: Tensor,
        inverse: BlockJacobi,
        floor: float,
        deadline: Deadline,
    ) -> tuple[Tensor, float]:
        """The blocks get as many steps as Sylvester's inverse would cost to build."""
        aims, (r, n, s) = (0.05 / self.contrast, floor), residual.shape
        if self.heads or not n * min(r, s) <= _PAIRED <= residual.numel():
            return system.solve(residual, inverse, *aims, deadline)
        steps = 20 + (n * min(r, s)) ** 3 // (_STEP_COST * residual.numel())
        update, left = system.iterated(residual, inverse, *aims, steps, deadline)
        if not left:
            return update, left
        paired = Sylvester(system, residual.shape, self.equations.floor)
        return system.solve(residual, paired if paired.reliable else inverse, *aims, deadline)


class Deflated(LocalSystem):
    """A local system plus ``shift · x xᵀ``, which by Brauer's theorem moves the eigenvalue of an
    eigenvector ``x`` and no other."""

    def __init__(self, system: LocalSystem, vector: Tensor, shift: float) -> None:
        super().__init__(system.left, system.core, system.right)
        self.vector, self.shift = vector, shift

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(x) + self.shift * (self.vector * x).sum() * self.vector

    def dense(self, size: int) -> Tensor:
        flat = self.vector.flatten()
        return super().dense(size) + self.shift * flat[:, None] * flat


class NullSweeps(BlockSweeps):
    """For ``A x = 0``. Each local solve is a step of inverse iteration, in Newton's form."""

    def _system(self, k: int, site: Site) -> LocalSystem:
        unit = site.core / site.core.norm()
        return Deflated(super()._system(k, site), unit, 2 * self.equations.floor)

    def _solve(self, k: int, site: Site, tol: float, deadline: Deadline) -> tuple[Tensor, float]:
        old = site.core / site.core.norm()
        image = self._system(k, site)(old)
        site = site._replace(core=old, residual=(image * old).sum() * old - image)
        new, change = super()._solve(k, site, tol, deadline)
        return new / new.norm(), change
