"""Legendre polynomials on a partition: the orthonormal basis in which functions are compared.

On a partition with a law, the polynomials that are orthogonal for that law take their place.
"""

from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tnpde.core.spaces.partition import Partition, integrating


@cache
def _tables(count: int) -> tuple[Tensor, Tensor]:
    """Chebyshev coefficients of the orthonormal Legendre polynomials, and their derivative."""
    # P_n(cos θ) = Σ_k a_k a_(n-k) cos (n - 2k)θ, with a_k = (2k choose k) / 4^k.
    degrees = np.arange(count)
    a = np.cumprod(np.r_[1.0, 1 - 0.5 / degrees[1:]])
    chebyshev = np.zeros((count, count))
    for n in degrees:
        np.add.at(chebyshev[:, n], abs(n - 2 * degrees[: n + 1]), a[: n + 1] * a[n::-1])
    norms = np.sqrt(2 * degrees + 1.0)
    gap = degrees - degrees[:, None]
    derivative = 2 * np.outer(norms, norms) * ((gap > 0) & (gap % 2 == 1))
    return torch.from_numpy(chebyshev * norms), torch.from_numpy(derivative)


class _Polynomials(torch.autograd.Function):
    """Two large operations where the recurrence takes one small one per degree. The arc cosine
    has no derivative at the ends, so autograd is given that of the polynomials."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, count: int) -> Tensor:
        angles = torch.acos((2 * x - 1).clamp(-1, 1))[:, None] * torch.arange(
            count, device=x.device
        )
        values = angles.cos_() @ _tables(count)[0].to(x)
        ctx.save_for_backward(values)
        return values

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (values,) = ctx.saved_tensors
        return (grad * (values @ _tables(values.shape[1])[1].to(values))).sum(1), None


def polynomials(x: Tensor, count: int, order: int = 0) -> Tensor:
    """A derivative ``(N, count)`` of the first orthonormal polynomials on (0, 1)."""
    values = _Polynomials.apply(x, count)
    for _ in range(order):
        values = values @ _tables(count)[1].to(values)
    return values


def _recurred(partition: Partition, owners: Tensor, local: Tensor, count: int) -> Tensor:
    """The polynomials ``(N, count)`` of a law, each point by the recurrence of its element."""
    assert partition.law is not None
    elements = [partition.law.recurrence(*ends, count) for ends in pairwise(partition.breaks)]
    tables = np.array([(recurrence.a[:count], recurrence.b[:count]) for recurrence in elements])
    a, b = local.new_tensor(tables).permute(1, 2, 0)
    if len(elements) > 1:
        breaks = local.new_tensor(partition.breaks)
        a, b, local = a[:, owners], b[:, owners], breaks[owners] + breaks.diff()[owners] * local
    rows = [0 * local, 0 * local + 1]
    for k in range(count - 1):
        rows.append(((local - a[k]) * rows[-1] - b[k] * rows[-2]) / b[k + 1])
    return torch.stack(rows[1:], 1)


def _spread(partition: Partition, owners: Tensor, local: Tensor, order: int) -> Tensor:
    """All the partition's functions, at points given by element and local coordinate."""
    count = max(partition.degrees) + 1
    if partition.law is None:
        values = polynomials(local, count, order)
    else:
        assert not order, "no operator differentiates along a parameter"
        values = _recurred(partition, owners, local, count)
    if len(partition.degrees) == 1:
        return values
    present = np.arange(count) <= np.array(partition.degrees)[:, None]
    sizes = np.sqrt(partition.masses) * partition.widths**order
    scales = torch.from_numpy(present / sizes[:, None]).to(local)
    columns = np.minimum(partition.offsets[:-1, None] + np.arange(count), partition.size - 1)
    index = torch.from_numpy(columns).to(local.device)[owners]
    empty = values.new_zeros(len(local), partition.size)
    return empty.scatter_add_(1, index, values * scales[owners])


def evaluate(partition: Partition, x: Tensor, order: int = 0) -> Tensor:
    """A derivative ``(N, size)`` of the partition's functions at the points ``x``."""
    breaks = x.new_tensor(partition.breaks)
    owners = torch.bucketize(x.detach().contiguous(), breaks[1:-1], right=True)
    return _spread(partition, owners, (x - breaks[owners]) / breaks.diff()[owners], order)


def at_nodes(partition: Partition, finer: Partition, order: int = 0) -> Tensor:
    """The same at the nodes of a finer partition, without rounding them in narrow elements."""
    starts, widths = np.array(finer.breaks[:-1])[finer.owners], finer.widths[finer.owners]
    owners = partition.locate(starts + widths / 2)
    offsets = starts - np.array(partition.breaks)[owners] + widths * finer.local_nodes
    local = torch.from_numpy(offsets / partition.widths[owners])
    return _spread(partition, torch.from_numpy(owners), local, order)


@lru_cache(maxsize=32)
def analysis(partition: Partition) -> Tensor:
    """The matrix from values at a partition's nodes to coefficients."""
    return at_nodes(partition, partition).T * torch.from_numpy(partition.rule[1])


def projection(source: Partition, target: Partition, order: int = 0) -> Tensor:
    """The matrix that projects a derivative of the source's functions onto the target's."""
    common = integrating(source, target)
    weighted = at_nodes(source, common, order) * torch.from_numpy(common.rule[1])[:, None]
    return at_nodes(target, common).T @ weighted


_small_projection = lru_cache(maxsize=256)(projection)


def transfer(source: Partition, target: Partition, like: Tensor) -> Tensor | None:
    """The L2 projection between two partitions, or None where it is the identity."""
    if source.degrees == target.degrees and source.breaks == target.breaks:
        return None
    small = source.size * target.size <= 2**17
    return (_small_projection if small else projection)(source, target).to(like)


def continuous(partition: Partition) -> Tensor:
    """Coefficients ``(size, n)`` of a basis of the continuous functions: the hats first, from
    left to right, and then integrated Legendre polynomials, which vanish at every break."""
    elements = len(partition.degrees)
    matrix = np.zeros((partition.size, partition.size - elements + 1))
    column = elements + 1
    for k, (row, degree) in enumerate(zip(partition.offsets, partition.degrees, strict=False)):
        matrix[row : row + 2, k : k + 2] = [[0.5, 0.5], [-0.5, 0.5]]
        bubbles = np.arange(degree - 1)
        matrix[row + bubbles, column + bubbles] = 1
        matrix[row + bubbles + 2, column + bubbles] = -1
        column += degree - 1
    degrees = np.arange(partition.size) - partition.offsets[partition.owners]
    norms = np.sqrt(partition.widths[partition.owners] / (2 * degrees + 1))
    return torch.from_numpy(matrix * norms[:, None])


def mean(partition: Partition) -> Tensor:
    """The row ``(1, size)`` that takes the mean; it also holds the constant's coefficients."""
    row = np.zeros((1, partition.size))
    row[0, partition.offsets[:-1]] = np.sqrt(partition.masses)
    return torch.from_numpy(row)


def jumps(partition: Partition) -> Tensor:
    """The matrix of ``Σ (u⁺ - u⁻) v⁺`` over the elements' starts, with ``u⁻ = 0`` at the first."""
    owners = torch.from_numpy(np.arange(len(partition.degrees)))
    starts, ends = (_spread(partition, owners, 0 * owners.double() + side, 0) for side in (0, 1))
    return starts.T @ starts - starts[1:].T @ ends[:-1]
