"""Exact draws from the inverse Christoffel function of a tree's tangent space, in O(d).

``K`` is the sum of the squares of an orthonormal basis. So each draw picks one basis function,
which is itself a tree of isometries, and samples its square one axis after another.

An axis that is not yet sampled must be integrated out. Drawing an index of an orthonormal basis
for it, and forgetting that later, has the same effect and keeps every state a vector.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tnpde.core.spaces.polynomials import Polynomials
from tnpde.core.tensors.train import normalized
from tnpde.core.tensors.trees import Tree


def _one_hot(odds: Tensor, rng: np.random.Generator) -> Tensor:
    """For each row, the unit vector of a column drawn with these odds."""
    totals = odds.cumsum(1)
    level = odds.new_tensor(rng.random((len(odds), 1))) * totals[:, -1:]
    index = (totals < level).sum(1, keepdim=True).clamp(max=odds.shape[1] - 1)
    return torch.zeros_like(odds).scatter_(1, index, 1.0)


class _Draws:
    """``target`` is the node whose core each draw's basis function varies. For a draw, the nodes
    above that hold the isometries of the complements, and all others their own cores."""

    def __init__(self, tree: Tree, targets: np.ndarray, rng: np.random.Generator) -> None:
        self.tree, self.rng, self.count = tree, rng, len(targets)
        self.like, self.root = tree.cores[-1], len(tree.cores) - 1
        self.here = [self._index(targets == k) for k in range(len(tree.cores))]
        self.below: list[Tensor] = []  # the draws whose target is in each subtree
        self.varied: list[Tensor] = []
        self.rising: list[Tensor] = []  # those draws' states on the leg to the parent
        self.guesses: dict[int, Tensor] = {}
        for k in range(len(tree.cores)):
            self._climb(k)

    def _index(self, mask: np.ndarray) -> Tensor:
        return torch.from_numpy(np.flatnonzero(mask)).to(self.like.device)

    def _climb(self, k: int) -> None:
        """Draw the varied core, and an index for each subtree that hangs off the path."""
        node = self.tree.shape.nodes[k]
        isometries, _ = self.tree.complements
        count = len(self.here[k])
        core = self.tree.cores[k].flatten(0, -2)
        varied = core.new_tensor(self.rng.standard_normal((count, len(core))))
        self.varied.append(varied if k == self.root else varied - varied @ core @ core.T)
        rows = [self.here[k]]
        states = [_one_hot(core.new_ones(count, isometries[k].shape[-1]), self.rng)]
        for child in () if isinstance(node, int) else node:
            block = torch.einsum("psj,nj->nps", isometries[child], self.rising[child])
            self.guesses[child] = guess = _one_hot(block.square().sum(1), self.rng)
            rows.append(self.below[child])
            states.append(normalized((block * guess[:, None]).sum(2))[0])
        self.below.append(torch.cat(rows))
        self.rising.append(torch.cat(states))
        if isinstance(node, tuple):
            self.guesses[node[1]] = self.rising[node[1]]

    def pair(self, k: int, states: Tensor) -> tuple[Tensor, Tensor]:
        """A node's matrices ``(N, left, right)`` for the states from above, and the state that
        stands for the right subtree while the left one is sampled."""
        (left, right), isometries = self.tree.shape.nodes[k], self.tree.complements[0]  # type: ignore[misc]
        core, shape = self.tree.cores[k], self.tree.cores[k].shape[:2]
        matrices = torch.einsum("abr,nr->nab", core, states)
        matrices[self.here[k]] = self.varied[k].unflatten(1, shape)
        for child, equation in ((left, "pba,np->nab"), (right, "pab,np->nab")):
            rows = self.below[child]
            matrices[rows] = torch.einsum(equation, isometries[child], states[rows])
        guess = _one_hot(matrices.square().sum(1), self.rng)
        for child in (left, right):
            guess[self.below[child]] = self.guesses[child]
        return matrices, guess

    def value(self, k: int, left: Tensor, right: Tensor) -> Tensor:
        """The vector that a sampled subtree shows its parent."""
        (first, second), isometries = self.tree.shape.nodes[k], self.tree.complements[0]  # type: ignore[misc]
        pairs = left[:, :, None] * right[:, None]
        values = torch.einsum("abr,nab->nr", self.tree.cores[k], pairs)
        for child, equation in ((first, "pba,nab->np"), (second, "pab,nab->np")):
            rows = self.below[child]
            values[rows] = torch.einsum(equation, isometries[child], pairs[rows])
        return values


def draw(
    tree: Tree,
    axes: Sequence[Polynomials],
    sizes: Sequence[int],
    count: int,
    rng: np.random.Generator,
) -> Tensor:
    """Points ``(count, d)``, for a tangent space with ``sizes`` functions at the nodes. Each rank
    of the tree must be at most the product of the two others at its parent."""
    draws = _Draws(tree, rng.choice(len(sizes), count, p=np.divide(sizes, sum(sizes))), rng)
    points, outputs = draws.like.new_zeros(count, len(axes)), draws.rising[-1]
    states = outputs.new_zeros(count, outputs.shape[1])
    states[draws.below[-1]] = _one_hot(outputs.square(), rng)
    pending: list[tuple[int, Tensor, Tensor | None]] = []  # a node, its matrices, its left values
    k = draws.root
    while True:
        while not isinstance(node := tree.shape.nodes[k], int):
            matrices, guess = draws.pair(k, states)
            pending.append((k, matrices, None))
            k, states = node[0], normalized((matrices * guess[:, None]).sum(2))[0]
        coefficients = states @ tree.cores[k].T
        coefficients[draws.here[k]] = draws.varied[k]
        points[:, node] = axes[node].draw(coefficients.T, rng)
        values = axes[node](points[:, node]).T @ tree.cores[k]
        while True:
            values[draws.here[k]] = draws.rising[k][: len(draws.here[k])]
            values = normalized(values)[0]
            if not pending:
                return points
            k, matrices, left = pending.pop()
            if left is None:
                break
            values = draws.value(k, left, values)
        pending.append((k, matrices[:0], values))
        k, states = tree.shape.nodes[k][1], normalized((matrices * values[:, :, None]).sum(1))[0]  # type: ignore[index]
