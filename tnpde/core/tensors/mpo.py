"""Trains of matrices with sparse bonds, woven from sums of short products."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tnpde.core.context import check_time
from tnpde.core.tensors.plans import contract
from tnpde.core.tensors.train import Train, normalized


class ProductTerm(NamedTuple):
    """One product in a sum: a label at some sites, and the identity at all others.

    Strands share the bond states of equal beginnings up to their pivots, and of equal endings
    after them. The weight is applied at the pivot, which must have a label.
    """

    weight: float
    pivot: int
    labels: Mapping[int, Hashable]


class Block(NamedTuple):
    """``weight · entry`` between two ranges of bond indices. No entry means the identity."""

    rows: slice
    columns: slice
    weight: float
    entry: Any


class Nodal(NamedTuple):
    """The entry ``Σ_q test[q, m] values[q, ρ, σ] trial[q, n]`` of a coefficient of high rank. Kept
    at its quadrature nodes, the product over the bonds costs ``q`` and not ``m n``."""

    test: Tensor
    values: Tensor
    trial: Tensor

    def transpose(self, first: int, last: int) -> Nodal:
        return self._replace(values=self.values.mT)

    def dense(self) -> Tensor:
        rows = [self.test.T @ (self.trial * column[:, None]) for column in self.values.flatten(1).T]
        return torch.stack(rows).unflatten(0, self.values.shape[1:]).permute(0, 2, 3, 1)

    def __call__(self, incoming: Tensor, size: int) -> Tensor:
        """``(ρ, a, s, n) -> (σ, a, s, size)``."""
        rank, a, s, n = incoming.shape
        at_nodes = self.trial[:, :n] @ incoming.reshape(-1, n).T
        mixed = self.values.mT @ at_nodes.view(-1, rank, a * s)
        return (mixed.flatten(1).T @ self.test[:, :size]).view(-1, a, s, size)


@dataclass(frozen=True, eq=False)
class SparseCore:
    """A core of which most blocks are zero. In an operator, entries are ``(ρ, m, n, σ)``."""

    left: int
    right: int
    blocks: tuple[Block, ...]

    def filled(self, entry: Callable[[Any], Any]) -> SparseCore:
        """The same pattern, with each entry mapped."""
        blocks = (b if b.entry is None else b._replace(entry=entry(b.entry)) for b in self.blocks)
        return replace(self, blocks=tuple(blocks))

    def flipped(self) -> SparseCore:
        """The core of an operator as a sweep from the other end sees it."""
        blocks = self.filled(lambda entry: entry.transpose(0, 3)).blocks
        swapped = tuple(b._replace(rows=b.columns, columns=b.rows) for b in blocks)
        return SparseCore(self.right, self.left, swapped)

    def dense(self, identity: Tensor) -> Tensor:
        """All blocks as one core ``(r, ..., s)``, given the mode part of the identity. Larger
        entries are cut to its size."""
        core = identity.new_zeros(self.left, *identity.shape, self.right)
        for rows, columns, weight, entry in self.blocks:
            if entry is None:
                core[rows, ..., columns].diagonal(dim1=0, dim2=-1).add_(
                    weight * identity[..., None]
                )
            else:
                entry = entry.dense() if isinstance(entry, Nodal) else entry
                core[rows, ..., columns] += weight * entry[:, *map(slice, identity.shape)]
        return core

    def push(
        self, environment: Tensor, core: Tensor, size: int, mass: Tensor | None = None
    ) -> Tensor:
        """Carry an edge ``(R, a, r)`` over a core ``(r, n, s)``, giving ``(S, a, size, s)``.

        Only the first ``size`` rows and the first ``n`` columns of each matrix take part. A
        ``mass`` matrix takes the place of the identity.
        """
        incoming = torch.tensordot(environment, core.mT, 1)  # (R, a, s, n)
        outgoing = core.new_zeros(self.right, *incoming.shape[1:3], size)
        for rows, columns, weight, entry in self.blocks:
            if entry is None:
                part = incoming[rows, :, :, :size] if mass is None else incoming[rows] @ mass.T
            elif isinstance(entry, Nodal):
                part = entry(incoming[rows], size)
            elif entry.shape[0] == entry.shape[3] == 1:
                part = incoming[rows] @ entry[0, :size, : core.shape[1], 0].T
            else:
                part = contract("pasn,pmnq->qasm", incoming[rows], entry[:, :size, : core.shape[1]])
            outgoing[columns].add_(part, alpha=weight)
        return outgoing.mT


IDENTITY = SparseCore(1, 1, (Block(slice(0, 1), slice(0, 1), 1.0, None),))
MPO = Sequence[SparseCore]


def applied(operator: MPO, train: Train) -> Train:
    """The operator times a train of one term. The ranks multiply."""
    (cores, log_scale), products = train.plain(), []
    for mpo_core, core in zip(operator, cores, strict=True):
        environment = torch.diag(core.new_ones(mpo_core.left * len(core))).view(
            -1, mpo_core.left, len(core)
        )
        products.append(
            mpo_core.push(environment.transpose(0, 1), core, core.shape[1])
            .permute(1, 2, 0, 3)
            .flatten(2)
        )
    return Train.of(products, log_scale)


def between(left: Train, operator: MPO, right: Train) -> float:
    """``leftᵀ operator right``, for trains of one term."""
    (tests, log), (trials, other) = left.plain(), right.plain()
    environment = tests[0].new_ones(1, 1, 1)
    for mpo_core, test, trial in zip(operator, tests, trials, strict=True):
        environment = test.flatten(0, 1).T @ mpo_core.push(
            environment, trial, test.shape[1]
        ).flatten(1, 2)
        environment, gain = normalized(environment, keep=0)
        log += float(gain)
    return float(environment) * math.exp(log + other)


def projected(entry: Any, basis: Tensor) -> Any:
    """An entry between combinations ``(n, m)`` of its first n functions."""
    n = len(basis)
    if isinstance(entry, Nodal):
        return Nodal(entry.test[:, :n] @ basis, entry.values, entry.trial[:, :n] @ basis)
    return contract("ma,pmnq,nb->pabq", basis, entry[:, :n, :n], basis)


def transposed(core: SparseCore) -> SparseCore:
    def entry(matrices: Any) -> Any:
        return (
            Nodal(matrices.trial, matrices.values, matrices.test)
            if isinstance(matrices, Nodal)
            else matrices.transpose(1, 2)
        )

    return core.filled(entry)


def bilinear(
    operator: MPO, cores: Sequence[Tensor], masses: Sequence[Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """The operator between the functions on a train's open leg: a matrix, and its log scale."""
    environment, log = cores[0].new_ones(1, 1, 1), cores[0].new_zeros(())
    for k in reversed(range(len(cores))):
        core = cores[k].transpose(0, 2)
        pushed = operator[k].flipped().push(environment, core, core.shape[1], masses and masses[k])  # type: ignore[arg-type]
        environment, gain = normalized(core.flatten(0, 1).T @ pushed.flatten(1, 2), keep=0)
        log = log + gain
    return environment[0], log


def mpo_from_products(
    products: Sequence[ProductTerm], sites: int, ranks: Callable[[Any], tuple[int, int]]
) -> list[SparseCore]:
    """The sum of the strands as a train whose entries are their labels.

    ``ranks(label)`` is the pair of bond sizes that a label stands for. The sum is exact, with
    exact zeros: rounding an operator would mix in products of several second derivatives.
    The cost is the total span of the strands, so a sum of ``d`` one-site terms has rank two.
    """
    states: list[dict[Hashable, slice]] = [{} for _ in range(sites + 1)]
    widths = [0] * (sites + 1)
    blocks: list[list[Block]] = [[] for _ in range(sites)]

    def reach(bond: int, key: Hashable, width: int) -> tuple[slice, bool]:
        new = key not in states[bond]
        if new:
            states[bond][key] = slice(widths[bond], widths[bond] + width)
            widths[bond] += width
        return states[bond][key], new

    def walk(state: slice, span: range, labels: Mapping[int, Hashable]) -> slice:
        check_time()
        forward = span.step > 0
        for site in span:
            label = labels.get(site)
            width = state.stop - state.start if label is None else ranks(label)[forward]
            target, new = reach(site + forward, (forward, state.start, label), width)
            if new:
                rows, columns = (state, target) if forward else (target, state)
                blocks[site].append(Block(rows, columns, 1.0, label))
            state = target
        return state

    unit = slice(0, 1)
    widths[0] = widths[-1] = 1
    unstarted, finished = [unit], [unit]
    for site in range(max(min(product.labels) for product in products)):
        unstarted.append(walk(unstarted[-1], range(site, site + 1), {}))
    for site in range(sites - 1, min(max(product.labels) for product in products), -1):
        finished.append(walk(finished[-1], range(site, site - 1, -1), {}))
    for weight, pivot, labels in products:
        first, last = min(labels), max(labels)
        rows = walk(unstarted[first], range(first, pivot), labels)
        columns = walk(finished[sites - 1 - last], range(last, pivot, -1), labels)
        blocks[pivot].append(Block(rows, columns, weight, labels[pivot]))
    return [SparseCore(widths[k], widths[k + 1], tuple(blocks[k])) for k in range(sites)]
