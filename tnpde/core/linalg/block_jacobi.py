"""A local system's approximate inverse that is exact on some legs of the core."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from tnpde.core.linalg.local import LocalSystem, factorised, kronecker_matrix
from tnpde.core.linalg.pencil import Pencil

_OWN_BLOCKS = 2e7  # multiplications for which each line may have its own
_SPREADS = 1.4, 6.0  # of the eigenvalues that share a block, of one leg or of two


class BlockJacobi:
    """It is exact on one or two ``legs``, and diagonal in the eigenvectors of the others' pencils.

    Those legs hold what no symmetric pencil describes: a flow, the stages of a step, or the
    couplings of components. Lines of the core with about the same eigenvalue share one block.
    """

    def __init__(self, system: LocalSystem, pencils: Sequence[Pencil], legs: Sequence[int]) -> None:
        self.system, self.pencils, self.legs = system, pencils, legs
        self.others = [k for k in range(3) if k not in legs]
        self.bases = [pencils[k].basis for k in self.others]
        self.size = math.prod(len(pencils[k].values) for k in legs)

    @cached_property
    def _bins(self) -> tuple[Tensor, Tensor | None, list[int]]:
        """The lowest eigenvalue of each line; if lines share blocks, the order that sorts them by
        theirs, and how many each block has."""
        sums = torch.stack([self.pencils[k].values.min() for k in self.legs]).sum()
        for k in self.others:
            sums = sums[..., None] + self.pencils[k].values
        sums = sums.flatten().abs()
        if len(sums) * self.size**3 <= _OWN_BLOCKS:
            return sums, None, []
        sums, order = sums.sort()
        ratios = (sums / sums[0].clamp(min=1e-30 * sums[-1])).nan_to_num(1.0).clamp(min=1.0)
        bins = (ratios.log() / math.log(_SPREADS[len(self.legs) - 1])).floor().cpu().numpy()
        return sums, order, np.unique(bins, return_counts=True)[1].tolist()

    @property
    def work(self) -> float:
        """The operations that it takes to factorise the blocks."""
        sums, order, counts = self._bins
        return (len(sums) if order is None else len(counts)) * self.size**3 * 2 / 3

    def _blocks(self) -> Tensor:
        (sums, order, counts), legs = self._bins, self.legs
        parts = self.system.parts(len(self.pencils[1].values))
        diagonals = [
            ((parts[k] @ basis) * basis).sum(-2)
            for k, basis in zip(self.others, self.bases, strict=True)
        ]
        if len(legs) == 1:
            equation = ("rsi,sj->ijr", "ri,sj->ijrs", "ri,rsj->ijs")[legs[0]]
            weights = torch.einsum(equation, *diagonals).flatten(0, 1)
        else:
            weights = diagonals[0].movedim(-1, 0)
        if order is not None:
            weights = torch.stack([part.mean(0) for part in weights[order].split(counts)])
        if len(legs) == 2:
            before, after = parts[: self.others[0]], parts[self.others[0] + 1 :]
            lumped = ([*before, row[..., None, None], *after] for row in weights)
            return torch.stack([kronecker_matrix(*factors) for factors in lumped])
        # A small shift keeps a block from being singular where the whole is not.
        own = self.pencils[legs[0]]
        unit = torch.diag(torch.ones_like(own.values)) if own.mass is None else own.mass
        return torch.tensordot(weights, parts[legs[0]], weights.ndim - 1) + 0.05 * sums.min() * unit

    @cached_property
    def _inverse(self) -> Callable[[Tensor], Tensor]:
        """From the lines of a residual to those of its correction."""
        blocks, (sums, order, counts) = self._blocks(), self._bins
        solvers: list[Callable[[Tensor], Tensor]]
        if order is not None and self.size > len(sums):  # too few lines to pay for inverses
            solvers = list(map(factorised, blocks))
        else:
            inverses = torch.linalg.inv_ex(blocks).inverse.mT.nan_to_num(0.0, 0.0, 0.0)
            if order is None:
                return lambda lines: lines[:, None] @ inverses
            solvers = [partial(torch.mm, mat2=inverse) for inverse in inverses]

        def binned(lines: Tensor) -> Tensor:
            parts = zip(solvers, lines[order].split(counts), strict=True)
            return lines.index_copy(0, order, torch.cat([solve(part) for solve, part in parts]))

        return binned

    def __call__(self, core: Tensor) -> Tensor:
        moved = core.permute(*self.others, *self.legs)
        shape = moved.shape
        for k, basis in enumerate(self.bases):
            moved = basis.T @ moved.reshape(math.prod(shape[:k]), shape[k], -1)
        moved = self._inverse(moved.view(-1, self.size))
        for k, basis in enumerate(self.bases):
            moved = basis @ moved.reshape(math.prod(shape[:k]), shape[k], -1)
        return moved.view(shape).movedim((0, 1, 2), (*self.others, *self.legs)).contiguous()
