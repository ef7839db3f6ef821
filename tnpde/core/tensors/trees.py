"""Tree tensor networks. A tensor train is the tree that branches off one leaf at each node."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tnpde.core.tensors.rounding import left_singular, rank_within, rounded
from tnpde.core.tensors.train import Train

Node = int | tuple[int, int]  # a leaf's axis, or the positions of two children


@dataclass(frozen=True)
class Shape:
    """A binary tree. Children come before their parent, so the root is last."""

    nodes: tuple[Node, ...]

    @classmethod
    def train(cls, dim: int) -> Shape:
        """Axis 0 is next to the root."""
        pairs = ((axis, dim + k - 1) for k, axis in enumerate(range(dim - 2, -1, -1)))
        return cls((*range(dim), *pairs))

    @classmethod
    def nested(cls, axes: Any) -> Shape:
        """From nested lists of axes. A list of more than two is split into balanced halves."""
        nodes: list[Node] = []

        def add(entry: Any) -> int:
            if isinstance(entry, int):
                nodes.append(entry)
            elif len(entry) == 1:
                return add(entry[0])
            else:
                nodes.append((add(entry[: len(entry) // 2]), add(entry[len(entry) // 2 :])))
            return len(nodes) - 1

        add(axes)
        return cls(tuple(nodes))

    @cached_property
    def inner(self) -> list[tuple[int, int, int]]:
        """Each node that has children, and those."""
        return [(k, *node) for k, node in enumerate(self.nodes) if not isinstance(node, int)]

    @cached_property
    def leaves(self) -> dict[int, int]:
        """The axis of each leaf."""
        return {k: node for k, node in enumerate(self.nodes) if isinstance(node, int)}


def paired(first: Tensor, second: Tensor) -> Tensor:
    """The Kronecker products ``(a b, N)`` of the columns of ``(a, N)`` and ``(b, N)``."""
    return (first[:, None] * second).flatten(0, 1)


@dataclass(frozen=True, eq=False)
class Tree:
    """A leaf's core is ``(n, r)``, and another's ``(r_left, r_right, r)``. The root's last leg
    is open: it numbers the outputs."""

    shape: Shape
    cores: tuple[Tensor, ...]

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(core.shape[-1] for core in self.cores)

    def bases(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Each node's functions ``(r, N)``, from each axis's features ``(n, N)``."""
        values: list[Tensor] = []
        for node, core in zip(self.shape.nodes, self.cores, strict=True):
            rows = features[node] if isinstance(node, int) else paired(*(values[k] for k in node))
            values.append(core.flatten(0, -2).T @ rows)
        return values

    def _changed(self, change: Any) -> Tree:
        """From the leaves up, ``change(node, matrix)`` picks an orthonormal basis for each core's
        columns, and the rest goes to the parent."""
        cores, carries = list(self.cores), {}  # type: ignore[var-annotated]
        for k, node in enumerate(self.shape.nodes):
            if not isinstance(node, int):
                cores[k] = carries[node[1]] @ torch.tensordot(carries[node[0]], cores[k], 1)
            if k < len(cores) - 1:
                matrix = cores[k].flatten(0, -2)
                basis = change(k, matrix)
                cores[k], carries[k] = basis.unflatten(0, cores[k].shape[:-1]), basis.T @ matrix
        return Tree(self.shape, tuple(cores))

    def orthogonal(self) -> Tree:
        """The same tensor, with orthonormal functions at every node but the root."""
        return self._changed(lambda k, matrix: torch.linalg.qr(matrix).Q)

    @cached_property
    def complements(self) -> tuple[list[Tensor], list[Tensor]]:
        """For an orthogonal tree, which is ``Σ U_i factor[i, j] V_j`` at each node with orthonormal
        ``V`` of the other axes: the isometries ``(parent's V, sibling's U, V)`` and the factors."""
        root = self.cores[-1]
        factors = [torch.diag(root.new_ones(root.shape[-1]))] * len(self.cores)
        isometries = list(factors)
        for k, left, right in reversed(self.shape.inner):
            core = self.cores[k] @ factors[k]
            for child, block in ((left, core.permute(2, 1, 0)), (right, core.permute(2, 0, 1))):
                q, r = torch.linalg.qr(block.flatten(0, 1))
                isometries[child], factors[child] = q.unflatten(0, block.shape[:2]), r.T
        return isometries, factors

    def rounded(self, tol: float = 0.0, max_ranks: Sequence[int] = ()) -> Tree:
        """Within relative ``tol``, or else cut to the given ranks. The result is orthogonal."""
        tree = self.orthogonal()
        budget = (tol * tree.cores[-1].norm()) ** 2 / max(1, len(self.cores) - 2)

        def leading(k: int, matrix: Tensor) -> Tensor:
            vectors, values = left_singular(matrix @ tree.complements[1][k])
            rank = rank_within(values**2, budget) if tol else len(values)
            return vectors[:, : min(rank, max_ranks[k] if max_ranks else rank)]

        return tree._changed(leading)

    def to_train(self, tol: float) -> tuple[Train, list[int]]:
        """An orthogonal tree as a train whose first site is the open leg, and the axes of its
        other sites. Each subtree is rounded to ``tol``, weighted by its part in the whole."""
        chains: dict[int, tuple[list[Tensor], list[int]]] = {}
        for k, node in enumerate(self.shape.nodes):
            core = self.cores[k]
            if isinstance(node, int):
                chains[k] = [core.T[:, :, None]], [node]
                continue
            (left, first), (right, second) = (chains.pop(child) for child in node)
            eye = torch.diag(core.new_ones(core.shape[1]))
            passing = [torch.einsum("anb,cd->acnbd", block, eye) for block in left[1:]]
            passing = [block.flatten(3).flatten(0, 1) for block in passing]
            head = torch.einsum("acr,anb->rnbc", core, left[0]).flatten(2)
            cores = [head, *passing, *right]
            if passing:
                vectors, values = left_singular(self.complements[1][k])
                values = values.clamp(min=1e-3 * tol * values[0] + 1e-300)
                leg = Train.of([(vectors * values).T[None], *cores])
                (leg_core, *cores), log = rounded(leg.mirrored(), tol).mirrored().plain()
                cores[0] = torch.tensordot(vectors / values @ leg_core[0], cores[0], 1) * math.exp(
                    log
                )
            chains[k] = cores, first + second
        cores, axes = chains[len(self.cores) - 1]
        return Train.of([torch.diag(cores[0].new_ones(len(cores[0])))[None], *cores]), axes
