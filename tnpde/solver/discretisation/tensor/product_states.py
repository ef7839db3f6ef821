"""The eigenpairs of a sum of one-axis operators, which are products."""

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from tnpde.core.estimate import SAFETY
from tnpde.core.limits import AccuracyError
from tnpde.core.linalg.pencil import Pencil
from tnpde.core.tensors.plans import contract, shared
from tnpde.core.tensors.rounding import factored, rank_within, rounded
from tnpde.core.tensors.train import Train
from tnpde.solver.discretisation.tensor.levels import Levels
from tnpde.solver.discretisation.tensor.system import System
from tnpde.solver.discretisation.tensor.wells import bumps, traps


class Pairs(NamedTuple):
    """Rising eigenvalues, their vectors of norm one, and a relative error of those. The next
    eigenvalue is about ``beyond``, if it was sought."""

    values: np.ndarray
    vectors: list[Train]
    error: float = 0.0
    failure: AccuracyError | None = None
    beyond: float = math.inf


def _sorted(pencil: Pencil) -> tuple[np.ndarray, Tensor]:
    values, order = pencil.values.sort()
    vectors = torch.diag(torch.ones_like(values)) if pencil.vectors is None else pencil.vectors
    return values.cpu().numpy(), vectors[:, order] / vectors[:, order].norm(dim=0)


def lowest_sums(values: Sequence[np.ndarray]) -> Iterator[tuple[float, dict[int, int]]]:
    """The sums of one value from each list, rising; each with its indices that are not zero."""
    queue: list[tuple[float, tuple[int, ...]]] = [(sum(spectrum[0] for spectrum in values), ())]
    while queue:
        total, raised = heapq.heappop(queue)
        indices = {axis: raised.count(axis) for axis in raised}
        yield total, indices
        for axis in range(max(raised, default=0), len(values)):
            if (index := indices.get(axis, 0) + 1) < len(values[axis]):
                rise = values[axis][index] - values[axis][index - 1]
                heapq.heappush(queue, (total + rise, (*raised, axis)))


def products(system: System, count: int) -> tuple[Pairs, list[dict[int, int]]]:
    """The lowest eigenpairs of the separable part, and each one's excited axes."""
    values, vectors = zip(*shared(_sorted, system.pencils), strict=True)
    sums, indices = zip(*islice(lowest_sums(values), count), strict=True)
    ground = shared(lambda modes: modes[None, :, :1], vectors)
    trains = [
        Train.of(
            [
                vectors[k][None, :, excited[k], None] if k in excited else core
                for k, core in enumerate(ground)
            ]
        )
        for excited in indices
    ]
    return Pairs(np.array(sums), trains), list(indices)


def by_products(levels: Levels, count: int, tol: float) -> Pairs:
    """A separable operator's pairs. Their error is the sum in squares of the axes' errors."""
    pairs, indices = products(levels.fine, count)

    def errors(embedding: Tensor, coarse: Pencil, fine: Pencil) -> np.ndarray:
        (_, rough), (values, exact) = _sorted(coarse), _sorted(fine)
        rough, result = embedding[: len(exact), : len(rough)] @ rough, np.ones(len(values))
        for k in range(min(count, rough.shape[1])):
            same = np.flatnonzero(
                abs(values - values[k])[: rough.shape[1]] <= tol * np.ptp(values[: k + 3])
            )
            span = rough[:, same.tolist()]
            result[k] = float((exact[:, k] - span @ (exact[:, k] @ span)).norm())
        return result

    each = shared(errors, levels.embeddings, levels.coarse.pencils, levels.fine.pencils)
    distance = max(
        math.hypot(*(row[excited.get(k, 0)] for k, row in enumerate(each))) for excited in indices
    )
    return pairs._replace(error=SAFETY * distance + 1e-15 * len(each) ** 0.5)


def by_dense_matrix(system: System, count: int) -> Pairs:
    """The lowest pairs of a system that is small, and not graded."""
    matrix = system.like.new_ones(1, 1, 1)
    for core, size in zip(system.operator, system.free, strict=True):
        site = core.dense(torch.diag(matrix.new_ones(size)))
        matrix = torch.einsum("abp,pmnq->ambnq", matrix, site).flatten(2, 3).flatten(0, 1)
    values, vectors = scipy.linalg.eigh(matrix[:, :, 0].cpu(), subset_by_index=(0, count - 1))
    trains = [factored(matrix.new_tensor(vector).view(system.free)) for vector in vectors.T]
    return Pairs(values, trains, 1e-14 * len(matrix) ** 0.5)


class RitzVectors:
    """Rough lowest eigenvectors of the whole operator, from the span of many products and of the
    states in its wells. Sweeps only descend, so they then skip no level that this span shows.
    The products of a ``confined`` system are states of its well already, and fewer serve."""

    def __init__(self, system: System, count: int, confined: bool = False) -> None:
        work = sum(core.left * core.right for core in system.operator)
        size = max(2 * count + 14, int(np.clip((2e8 / work) ** 0.5, 40, min(50 * count + 50, 500))))
        size = max(2 * count, min(12 * count, 1000)) + 10 if confined else size
        others = [] if confined else bumps(system, traps(system.form))
        self.basis = Train.stack(products(system, size)[0].vectors + others)
        self.loss = 1e-2 if confined else 1e-4  # the share that a mixture may leave out
        gram, matrix = 1.0, system.like.new_ones(self.basis.terms, self.basis.terms, 1)
        for core, mpo_core in zip(self.basis.cores, system.operator, strict=True):
            factors, index = core[:, 0, :, 0].unique(dim=0, return_inverse=True)
            gram = gram * (factors @ factors.T)[index][:, index]
            whole = mpo_core.dense(torch.diag(core.new_ones(core.shape[2])))
            blocks = contract("am,pmnq,bn->abpq", factors, whole, factors)
            after = matrix.new_empty(*matrix.shape[:2], mpo_core.right)
            for k, block in enumerate(blocks):  # the rows that share a factor go together
                rows = (index == k).nonzero()[:, 0]
                after[rows] = (matrix[rows].transpose(0, 1) @ block[index]).transpose(0, 1)
            matrix = after
        sizes, axes = torch.linalg.eigh(gram)
        whitening = (axes * sizes.abs().rsqrt())[:, sizes > 1e-6]
        values, vectors = torch.linalg.eigh(whitening.T @ matrix[:, :, 0] @ whitening)
        self.values, self.weights = values.cpu().numpy(), whitening @ vectors

    def mixture(self, shares: np.ndarray) -> Train:
        """A combination of the lowest vectors, to about two digits."""
        column, (first, *rest) = (
            self.weights[:, : len(shares)] @ self.weights.new_tensor(shares),
            self.basis.cores,
        )
        sizes, order = column.abs().sort(descending=True)
        kept = order[: min(100, rank_within(sizes**2, self.loss))]
        signed = Train((first * column[:, None, None, None], *rest), 0 * column)
        return rounded(signed.selected(kept), 0.02)
