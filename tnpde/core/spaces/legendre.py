"""Legendre polynomials on a partition: the orthonormal basis in which functions are compared.

On a partition with a law, the polynomials that are orthogonal for that law take their place.
"""

from functools import cache, lru_cache
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from tnpde.core.spaces.partition import Partition, integrating

Sparse = Any  # a SciPy array

_SMALL = 2**15  # entries of a matrix that is quicker to compute with its zeros
_DENSE = 2**23  # entries past which a matrix between partitions is a sparse tensor


@cache
def _tables(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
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
    return torch.from_numpy(chebyshev * norms).to(device), torch.from_numpy(derivative).to(device)


def _values(x: Tensor, count: int) -> Tensor:
    angles = torch.acos((2 * x - 1).clamp(-1, 1))[:, None] * torch.arange(count, device=x.device)
    return angles.cos_() @ _tables(count, x.device)[0].to(x)


class _Polynomials(torch.autograd.Function):
    """Two large operations where the recurrence takes one small one per degree. The arc cosine
    has no derivative at the ends, so autograd is given that of the polynomials."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, count: int) -> Tensor:
        values = _values(x, count)
        ctx.save_for_backward(values)
        return values

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (values,) = ctx.saved_tensors
        return (grad * (values @ _tables(values.shape[1], values.device)[1].to(values))).sum(
            1
        ), None


def polynomials(x: Tensor, count: int, order: int = 0) -> Tensor:
    """A derivative ``(N, count)`` of the first orthonormal polynomials on (0, 1)."""
    values = _Polynomials.apply(x, count) if x.requires_grad else _values(x, count)
    for _ in range(order):
        values = values @ _tables(count, x.device)[1].to(values)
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


def _rows(partition: Partition, owners: Tensor, local: Tensor, order: int) -> tuple[Tensor, Tensor]:
    """For points given by element and local coordinate, the values of that element's functions and
    their indices. Elements of lower degree are padded with zeros."""
    count = max(partition.degrees) + 1
    if partition.law is None:
        values = polynomials(local, count, order)
    else:
        assert not order, "no operator differentiates along a parameter"
        values = _recurred(partition, owners, local, count)
    if len(partition.degrees) == 1:
        return values, torch.arange(count, device=local.device).expand(len(local), -1)
    scales, columns = _layout(partition, order, local.device)
    return values * scales.to(local)[owners], columns[owners]


@lru_cache(maxsize=256)
def _layout(partition: Partition, order: int, device: torch.device) -> tuple[Tensor, Tensor]:
    degrees = np.arange(max(partition.degrees) + 1)
    present = degrees <= np.array(partition.degrees)[:, None]
    sizes = np.sqrt(partition.masses) * partition.widths**order
    columns = np.minimum(partition.offsets[:-1, None] + degrees, partition.size - 1)
    return torch.from_numpy(present / sizes[:, None]).to(device), torch.from_numpy(columns).to(
        device
    )


@lru_cache(maxsize=256)
def _breaks(partition: Partition, device: torch.device) -> Tensor:
    return torch.from_numpy(np.array(partition.breaks)).to(device)


def _spread(partition: Partition, owners: Tensor, local: Tensor, order: int) -> Tensor:
    """All the partition's functions at such points."""
    values, index = _rows(partition, owners, local, order)
    if len(partition.degrees) == 1:
        return values
    return values.new_zeros(len(local), partition.size).scatter_add_(1, index, values)


def _located(partition: Partition, x: Tensor) -> tuple[Tensor, Tensor]:
    if len(partition.degrees) == 1:
        return x.new_zeros(len(x), dtype=torch.long), x
    breaks = _breaks(partition, x.device).to(x)
    owners = torch.bucketize(x.detach().contiguous(), breaks[1:-1], right=True)
    return owners, (x - breaks[owners]) / breaks.diff()[owners]


def _nodes_in(partition: Partition, finer: Partition) -> tuple[Tensor, Tensor]:
    """The elements and local coordinates of the nodes, without rounding them in narrow elements."""
    starts, widths = np.array(finer.breaks[:-1])[finer.owners], finer.widths[finer.owners]
    owners = partition.locate(starts + widths / 2)
    offsets = starts - np.array(partition.breaks)[owners] + widths * finer.local_nodes
    return torch.from_numpy(owners), torch.from_numpy(offsets / partition.widths[owners])


def _compressed(partition: Partition, values: Tensor, index: Tensor) -> Sparse:
    starts = np.arange(len(values) + 1) * values.shape[1]
    entries = values.numpy().ravel(), index.numpy().flatten(), starts
    matrix = scipy.sparse.csr_array(entries, (len(values), partition.size))
    matrix.eliminate_zeros()
    return matrix


def _tensor(matrix: Sparse) -> Tensor:
    if matrix.shape[0] * matrix.shape[1] <= _DENSE:
        return torch.from_numpy(matrix.toarray())
    matrix = matrix.tocoo()
    index, values = torch.from_numpy(np.array(matrix.coords, int)), torch.from_numpy(matrix.data)
    return torch.sparse_coo_tensor(
        index, values, matrix.shape, device="cpu", check_invariants=False
    )


def evaluate(partition: Partition, x: Tensor, order: int = 0) -> Tensor:
    """A derivative ``(N, size)`` of the partition's functions at the points ``x``."""
    return _spread(partition, *_located(partition, x), order)


@lru_cache(maxsize=256)
def ends(partition: Partition) -> Tensor:
    """The values ``(2, size)`` at the two ends."""
    return evaluate(partition, torch.from_numpy(np.arange(2.0)))


def sparse_values(partition: Partition, x: np.ndarray) -> Sparse:
    """The values as a sparse array."""
    return _compressed(partition, *_rows(partition, *_located(partition, torch.from_numpy(x)), 0))


def sparse_at_nodes(partition: Partition, finer: Partition, order: int = 0) -> Sparse:
    """A derivative at the nodes of a finer partition, as a sparse array."""
    return _compressed(partition, *_rows(partition, *_nodes_in(partition, finer), order))


def at_nodes(partition: Partition, finer: Partition, order: int = 0) -> Tensor:
    """The same as a tensor, which is sparse only if it is very large."""
    if partition.size * finer.size > _DENSE:
        return _tensor(sparse_at_nodes(partition, finer, order))
    return _spread(partition, *_nodes_in(partition, finer), order)


@lru_cache(maxsize=32)
def analysis(partition: Partition) -> Tensor:
    """The matrix from values at a partition's nodes to coefficients."""
    return at_nodes(partition, partition).T * torch.from_numpy(partition.rule[1])


def sparse_projection(source: Partition, target: Partition, order: int = 0) -> Sparse:
    """The matrix that projects a derivative of the source's functions onto the target's."""
    common = integrating(source, target)
    weighted = sparse_at_nodes(source, common, order) * common.rule[1][:, None]
    return (sparse_at_nodes(target, common).T @ weighted).tocsr()


def projection(source: Partition, target: Partition, order: int = 0) -> Tensor:
    """The same as a tensor, which is sparse only if it is very large."""
    if not order and source.breaks == target.breaks and source.law is target.law:
        degrees = np.arange(source.size) - source.offsets[source.owners]
        kept = np.flatnonzero(degrees <= np.array(target.degrees)[source.owners])
        entries = np.ones(len(kept)), ((target.offsets[source.owners] + degrees)[kept], kept)
        return _tensor(scipy.sparse.coo_array(entries, (target.size, source.size)))
    if source.size * target.size > _SMALL:
        return _tensor(sparse_projection(source, target, order))
    common = integrating(source, target)
    weighted = at_nodes(source, common, order) * torch.from_numpy(common.rule[1])[:, None]
    return at_nodes(target, common).T @ weighted


def derivative(partition: Partition) -> Tensor:
    """The matrix from a function's coefficients to those of its derivative on each element."""
    if partition.law is None:
        return projection(partition, partition, order=1)
    with torch.enable_grad():
        nodes = torch.from_numpy(partition.rule[0]).clone().requires_grad_()
        sums = (evaluate(partition, nodes) + 0 * nodes[:, None]).sum(0)
        slopes = [torch.autograd.grad(total, nodes, retain_graph=True)[0] for total in sums]
    return analysis(partition) @ torch.stack(slopes, 1)


_small_projection = lru_cache(maxsize=256)(projection)


def transfer(source: Partition, target: Partition, like: Tensor) -> Tensor | None:
    """The L2 projection between two partitions, or None where it is the identity."""
    if source.degrees == target.degrees and source.breaks == target.breaks:
        return None
    small = source.size * target.size <= 2**17
    return (_small_projection if small else projection)(source, target).to(like)


def sparse_continuous(partition: Partition, order: int = 0) -> Sparse:
    """Coefficients ``(size, n)`` of a basis of the continuous functions, or of its slopes: the hats
    first, from left to right, and then integrated Legendre polynomials, which vanish at every
    break."""
    starts, owners, hats = partition.offsets[:-1], partition.owners, len(partition.breaks)
    degrees, left = np.arange(partition.size) - starts[owners], np.arange(hats - 1)
    tops = np.flatnonzero(degrees > 1)
    bubbles = hats + np.arange(len(tops))
    if order:
        slopes = [(starts, left, -1.0), (starts, left + 1, 1.0)]
        parts = [*slopes, (tops - 1, bubbles, 2.0 - 4 * degrees[tops])]
    else:
        parts = [(starts, left, 0.5), (starts, left + 1, 0.5), (tops - 2, bubbles, 1.0)]
        parts += [(starts + 1, left, -0.5), (starts + 1, left + 1, 0.5), (tops, bubbles, -1.0)]
    rows, columns, values = map(
        np.concatenate, zip(*starmap(np.broadcast_arrays, parts), strict=True)
    )
    widths = partition.widths[owners]
    values = values * (np.sqrt(widths / (2 * degrees + 1)) / widths**order)[rows]
    return scipy.sparse.csr_array((values, (rows, columns)), (partition.size, hats + len(tops)))


def continuous(partition: Partition) -> Tensor:
    """The coefficients of that basis, as a dense tensor."""
    return torch.from_numpy(sparse_continuous(partition).toarray())


def mean(partition: Partition) -> Tensor:
    """The row ``(1, size)`` that takes the mean; it also holds the constant's coefficients."""
    row = np.zeros((1, partition.size))
    row[0, partition.offsets[:-1]] = np.sqrt(partition.masses)
    return torch.from_numpy(row)


def jumps(partition: Partition) -> Tensor:
    """The matrix of ``Σ (u⁺ - u⁻) v⁺`` over the elements' starts, with ``u⁻ = 0`` at the first."""
    owners = torch.from_numpy(np.arange(len(partition.degrees)))
    starts, stops = (_spread(partition, owners, 0 * owners.double() + side, 0) for side in (0, 1))
    return starts.T @ starts - starts[1:].T @ stops[:-1]
