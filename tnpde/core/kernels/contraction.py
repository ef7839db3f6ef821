"""Summing a neural train against a source over a grid: ``Σ_y w(y) H(y) g(y)``."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tnpde.core.fields.cross import Request
from tnpde.core.fields.field import Field, separated_source
from tnpde.core.functions.grouping import grouped
from tnpde.core.functions.separated import Separated
from tnpde.core.kernels.neural_train import NeuralTrain
from tnpde.core.limits import MAX_GRID_POINTS, AccuracyError
from tnpde.core.spaces.grids import Grid
from tnpde.core.tensors.plans import contract, shared
from tnpde.core.tensors.train import log_sum, normalized

BUDGET = 2**26  # bytes
_SMALL_GRID = 2**18  # points; summing them is quicker than a cross approximation


class Separable:
    """The sweep of the paper's Theorem 1, for a source that is a product, a sum of products or
    a train. It takes O(d) time, and without gradients memory for one site."""

    def __init__(self, source: Separated, grid: Grid) -> None:
        self.grid = grid
        self.sites, self.log_weights = grouped(source, grid.groups)
        self._kept: tuple[Any, Grid, list[Tensor], Tensor] | None = None

    def _on(self, like: Tensor) -> tuple[Grid, list[Tensor], Tensor]:
        """The grid, the source's weighted cores ``(K, a, p, b)`` on it, and its log weights. They
        stay on the device, so that a contraction never waits for the host."""
        if self._kept is None or self._kept[0] != (like.device, like.dtype):
            rules = shared(lambda rule: rule.to(like), self.grid.rules)
            cores = shared(
                lambda site, rule: (site.at(rule.nodes) * rule.weights[:, None]).contiguous(),
                self.sites,
                rules,
            )
            grid = replace(self.grid, rules=tuple(rules))
            self._kept = (like.device, like.dtype), grid, cores, self.log_weights.to(like.device)
        return self._kept[1:]

    def __call__(self, train: NeuralTrain) -> Tensor:
        like = train.log_scale
        grid, sources, logs = self._on(like)
        tail = like.new_ones(len(logs), 1, 1)
        sites = zip(train.factors_backwards(grid), sources[::-1], strict=True)
        for site, ((features, head), values) in enumerate(sites):
            # The sum over the nodes comes first, so the core on the grid is never made.
            moments = features.T @ values
            if values.shape[1] == values.shape[3] == 1:  # a plan's calls would cost more than this
                pairs = (moments[:, 0] * tail.mT).flatten(1)
                tail = torch.nn.functional.linear(pairs, head.flatten(1))[:, :, None]
            else:
                tail = contract("rns,kanb,ksb->kra", head, moments, tail)
            if site % 3 == 0:
                tail, log = normalized(tail)
                logs = logs + log
        mantissa, log = log_sum(tail[:, :, 0].T, logs)
        return (mantissa * (log + train.log_scale).exp()).to(like)


class Full:
    """The sum over every grid point of the paper's equations 12 and 14, for any source.

    It works in chunks that fit ``budget`` bytes beside the cores, forward and backward. The
    source may use a dozen temporaries of the size of its result.
    """

    def __init__(self, source: Field, grid: Grid, budget: int = BUDGET) -> None:
        if grid.size > MAX_GRID_POINTS:
            raise ValueError(
                f"The full contraction would sum 10^{math.log10(grid.size):.1f} points, past the "
                f"limit of {MAX_GRID_POINTS:.0e}. Use fewer points, or a separable source."
            )
        self.source, self.grid, self.budget = source, grid, budget
        self._only: Tensor | None = None  # the source on a grid that is one chunk

    def __call__(self, train: NeuralTrain) -> Tensor:
        cores = list(train.cores_backwards(self.grid))[::-1]
        weights = (rule.weights.to(train.log_scale)[:, None] for rule in self.grid.rules)
        return _Chunked.apply(self, *map(torch.mul, cores, weights)) * train.log_scale.exp()

    def chunks(self, rank: int) -> Iterator[tuple[int, range]]:
        """Each is some index tuples of the first sites, with all those of the others."""
        shape, per_point = self.grid.shape, 8 * (6 * self.grid.box.dim + 16 + 4 * rank)
        for split in range(len(shape) + 1):
            rows = self.budget // (per_point * math.prod(shape[split:]) + 32 * split * rank**2)
            if rows:
                total = math.prod(shape[:split])
                return ((split, range(k, min(k + rows, total))) for k in range(0, total, rows))
        raise ValueError(f"A budget of {self.budget} bytes does not hold even one grid point.")

    def part(self, cores: Sequence[Tensor], split: int, rows: range) -> Tensor:
        shape = self.grid.shape
        index = np.unravel_index(rows, shape[:split]) if split else ()
        block = self._values(index, split, len(rows)).to(cores[0])[..., None]
        for core in reversed(cores[split:]):
            block = contract("bps,rps->br", block.reshape(-1, *core.shape[1:]), core)
        block = block.reshape(len(rows), -1)
        for core, picks in zip(cores[:split][::-1], index[::-1], strict=True):
            block = contract("rbs,bs->br", core[:, torch.from_numpy(picks).to(core.device)], block)
        return block.sum(0)

    def _values(self, index: Sequence[np.ndarray], split: int, rows: int) -> Tensor:
        if self._only is not None and not split:
            return self._only
        shape = (rows, *self.grid.shape[split:])
        column = {axis: k for k, axis in enumerate(self.source.axes)}
        points = np.empty((len(column), math.prod(shape)))
        for site, (group, rule) in enumerate(zip(self.grid.groups, self.grid.rules, strict=True)):
            nodes = rule.nodes.numpy()[index[site]] if site < split else rule.nodes.numpy()
            faster = math.prod(shape[max(site - split + 1, 0) + 1 :])
            for axis, x in zip(group, nodes.T, strict=True):
                if axis in column:
                    points[column[axis]].reshape(-1, len(x), faster)[:] = x[:, None]
        values = torch.from_numpy(np.array(self.source.sample(points.T)))
        self._only = None if split else values
        return values


class _Chunked(torch.autograd.Function):
    """The backward pass computes each chunk again, so nothing is kept from one to the next."""

    @staticmethod
    def forward(ctx: Any, full: Full, *cores: Tensor) -> Tensor:
        ctx.full, ctx.rank = full, max(map(len, cores))
        ctx.save_for_backward(*cores)
        total = cores[0].new_zeros(len(cores[0]))
        for chunk in full.chunks(ctx.rank):
            total += full.part(cores, *chunk)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cores = [core.detach().requires_grad_() for core in ctx.saved_tensors]
        with torch.enable_grad():
            for chunk in ctx.full.chunks(ctx.rank):
                ctx.full.part(cores, *chunk).backward(grad)
        return None, *(core.grad for core in cores)


Contraction = Separable | Full


def contraction(source: Field, grid: Grid, tol: float = 1e-10) -> Contraction:
    """The quicker contraction for a source. Where the grid is large, one that is not separable
    is first approximated by a train to ``tol``."""
    if not source.is_separable and grid.size <= _SMALL_GRID:
        return Full(source, grid)
    separated = separated_source(source, Request(tol))
    if separated.error <= max(1e3 * tol, 1e-6):
        return Separable(separated, grid)
    if grid.size <= MAX_GRID_POINTS:
        return Full(source, grid)
    raise AccuracyError(
        f"{source.name} could be approximated by a train only to {separated.error:.1e}, and the "
        f"grid is too large to sum in full. Smooth it, or use a smaller grid."
    )
