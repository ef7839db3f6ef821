"""The inverse of a Kronecker sum, on the three legs of a core."""

from functools import cached_property

import torch
from torch import Tensor

from tnpde.core.linalg.pencil import Pencil, Similar, transformed


def floored(values: Tensor, floor: float) -> Tensor:
    return values.masked_fill(values.abs() < floor, floor) if floor else values


class KroneckerInverse:
    """The inverse of the Kronecker sum of three pencils, applied to cores ``(r, n, s)``.

    Eigenvalues smaller than ``floor`` are raised to it. Unless ``skew``, skew parts are left
    out, as are the slight ones unless the inverse is to be ``exact``, to five digits or more.
    """

    def __init__(
        self, pencils: tuple[Pencil, Pencil, Pencil], floor: float, skew: bool, exact: bool = True
    ) -> None:
        self.pencils, self.floor, self.exact = pencils, floor, exact
        a, b, c = (pencil.values for pencil in pencils)
        self.sums = floored(a[:, None, None] + b[:, None] + c, floor)
        least = 1e-5 if exact else 1.5
        self._skew = [k for k in (0, 2, 1) if skew and not pencils[k].skewness < least]

    @property
    def skewness(self) -> float:
        """That of the skew parts that it holds."""
        return max((self.pencils[k].skewness for k in self._skew), default=0.0)

    def __call__(self, core: Tensor) -> Tensor:
        bases = [pencil.vectors for pencil in self.pencils]
        core = transformed(core, [None if basis is None else basis.T for basis in bases])
        return transformed(self._with_skew_parts(core) if self._skew else core / self.sums, bases)

    @cached_property
    def _forms(self) -> list[Similar | None]:
        """Of the skew legs: diagonal if a preconditioner can bear that, and else triangular."""

        def form(pencil: Pencil) -> Similar:
            return (not self.exact and pencil.eigen) or pencil.schur

        return [form(pencil) if k in self._skew else None for k, pencil in enumerate(self.pencils)]

    def _with_skew_parts(self, core: Tensor) -> Tensor:
        """Bartels and Stewart's method. The diagonal legs go as one batch."""
        forms = self._forms
        parts = [f.matrix if f else p.values for f, p in zip(forms, self.pencils, strict=True)]
        legs = sorted((k for k in self._skew if parts[k].ndim == 2), key=lambda k: core.shape[k])
        others = [k for k in range(3) if k not in legs]
        core = transformed(core + 0j, [form and form.inverse for form in forms])
        shifts = core.new_zeros(1)
        for k in others:
            shifts = (shifts[:, None] + parts[k]).flatten()
        ordered = core.permute(*legs, *others)
        block = ordered.reshape(*ordered.shape[: len(legs)], -1).contiguous()
        if legs:
            self._substitute(block, shifts, [parts[k] for k in legs])
        else:
            block /= floored(shifts, self.floor)
        core = block.view(ordered.shape).movedim((0, 1, 2), (*legs, *others))
        return transformed(core, [form and form.vectors for form in forms]).real

    def _substitute(self, block: Tensor, shifts: Tensor, triangles: list[Tensor]) -> None:
        """Solve in place, for a triangular matrix on each leg but the last, which has shifts."""
        first, *rest = triangles
        if not rest and len(shifts) * len(first) < 2000:
            matrices = first.repeat(len(shifts), 1, 1)
            matrices.diagonal(dim1=1, dim2=2).copy_(
                floored(first.diagonal() + shifts[:, None], self.floor)
            )
            block[:] = torch.linalg.solve_triangular(matrices, block.T[:, :, None], upper=True)[
                ..., 0
            ].T
            return
        for i in reversed(range(len(first))):
            block[i] -= torch.tensordot(first[i, i + 1 :], block[i + 1 :], 1)
            if rest:
                self._substitute(block[i], shifts + first[i, i], rest)
            else:
                block[i] /= floored(shifts + first[i, i], self.floor)
