"""Local systems that are far from their Kronecker sum, as under a strong coupled drift.

A drift ``b`` outweighs the diffusion on every wave longer than ``1/|b|``, and GMRES then takes
about as many steps as the Péclet number of the longest wave that its preconditioner misses. So the
long waves get a coarse space, and a flow in a plane is inverted as a whole. On any one wave, a part
of the drift is worse than none: it puts eigenvalues on all sides of zero.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from tnpde.core.context import Deadline
from tnpde.core.linalg.block_jacobi import BlockJacobi
from tnpde.core.linalg.kronecker import KroneckerInverse, floored
from tnpde.core.linalg.local import LocalSystem, factorised, gmres, kronecker_matrix
from tnpde.core.linalg.pencil import Pencil, transformed

COARSE_WORK = 20  # products with the operator, that the coarse space may cost to factorise
_DAMPING = 3.0  # of the diffusion beside a coarse space, which cannot resolve the drift's layers
_MAX_BLOCK = 3000  # unknowns of a plane
_PROBED = 6  # modes of each leg, among which a drift is looked for
_SINGLE = 1e-4  # the reduction of a residual that float32 can give


def _float32_is_whole() -> bool:
    """Whether its products keep all their digits. A user may have traded them for speed."""
    products = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    reduced = any(backend.fp32_precision not in ("none", "ieee") for backend in products)
    return not (reduced or any(map(torch.is_autocast_enabled, ("cpu", "cuda"))))


class ModalSystem:
    """A local system in the eigenvectors of its pencils, lowest first. There the Kronecker sum is
    diagonal, and the operator so well scaled that float32 serves for a few digits."""

    def __init__(self, system: LocalSystem, inverse: KroneckerInverse, reduction: float) -> None:
        values, orders = zip(*(pencil.values.sort() for pencil in inverse.pencils), strict=True)
        self.bases = [p.basis[:, order] for p, order in zip(inverse.pencils, orders, strict=True)]
        a, b, c = values
        sums = floored(a[:, None, None] + b[:, None] + c, inverse.floor)
        single = reduction >= _SINGLE and 1e-12 < float(sums.abs().max()) < 1e16
        dtype = torch.float32 if single and _float32_is_whole() else sums.dtype
        self.system = system.turned(self.bases, inverse.pencils[1].mass is None, dtype)
        self.sums, self.values = sums.to(dtype), [part.to(dtype) for part in values]
        self._parts = self.system.parts(len(b))

    def _lowest(self, counts: Sequence[int]) -> Tensor:
        """The matrix of so many of each leg's lowest modes."""
        return kronecker_matrix(*(p[..., :n, :n] for p, n in zip(self._parts, counts, strict=True)))

    @cached_property
    def work(self) -> float:
        """The operations of one step of GMRES, with its calls counted as some more."""
        (r, n, s), left, right = self.sums.shape, self.system.core.left, self.system.core.right
        return 2 * r * n * s * (left * r + 2 * max(left, right) * n + right * s + 100) + 1e7

    @cached_property
    def two_level(self) -> Callable[[Tensor], Tensor]:
        """An inverse that holds the whole drift on the lowest modes, and none on the others."""
        rises = [(values - values[0]).tolist() for values in self.values]
        counts, most = [0, 0, 0], (COARSE_WORK * self.work) ** (1 / 3)
        modes = sorted((rise, j, leg) for leg in range(3) for j, rise in enumerate(rises[leg]))
        for *_, k in modes:
            if math.prod(n + (leg == k) for leg, n in enumerate(counts)) <= most:
                counts[k] += 1
        coarse, damped = tuple(map(slice, counts)), _DAMPING * self.sums
        solve = factorised(
            self._lowest(counts) + torch.diag((damped - self.sums)[coarse].flatten())
        )

        def inverse(residual: Tensor) -> Tensor:
            result = residual / damped
            result[coarse] = solve(residual[coarse].reshape(1, -1)).view(counts)
            return result

        return inverse

    def on_plane(self) -> BlockJacobi | None:
        """The inverse that is exact on the legs that the drift is along, if they are so few."""
        counts = [min(n, _PROBED) for n in self.sums.shape]
        scale = self.sums[*map(slice, counts)].abs().rsqrt().flatten()
        low = (self._lowest(counts) * scale * scale[:, None]).view(*counts, *counts)
        # A first derivative is skew on its own leg, and its coefficient symmetric on all.
        drifts = torch.stack([(low - low.transpose(k, k + 3)).norm() for k in range(3)]).tolist()
        legs = [k for k in range(3) if drifts[k] > max(1.0, max(drifts) / 10)]
        if len(legs) not in (1, 2) or math.prod(self.sums.shape[k] for k in legs) > _MAX_BLOCK:
            return None
        return BlockJacobi(self.system, [Pencil.diagonal(values) for values in self.values], legs)

    def solve(
        self,
        residual: Tensor,
        inverse: Callable[[Tensor], Tensor],
        reduction: float,
        floor: float,
        steps: int,
        deadline: Deadline,
    ) -> tuple[Tensor, float]:
        """As ``LocalSystem.solve``, in so many steps. The residual is in the system's own basis.

        It is measured in the dual norm of the Kronecker sum, where it bounds the error of a
        coercive system. The ``inverse`` would understate that, so it acts on the right.
        """
        load, roots = transformed(residual, [b.T for b in self.bases]), self.sums.abs().sqrt()
        size = (load / roots).norm().clamp(min=1e-300)
        unit = float(transformed(load / self.sums, self.bases).norm()) or 1.0
        weights, left = gmres(
            lambda x: self.system(inverse(roots * x)) / roots,
            (load / roots / size).to(roots.dtype),
            reduction,
            min(floor / unit, 0.9),
            steps,
            deadline,
        )
        return transformed(inverse(roots * weights).to(load.dtype) * size, self.bases), left * unit
