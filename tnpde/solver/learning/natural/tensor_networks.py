"""Tree tensor networks over orthonormal polynomials, as a model class.

With the tree in orthogonal form, the tangent space is an orthogonal sum over the nodes: a change
of a node's core that is orthogonal to the core, times the node's orthonormal complements. So the
basis is exact, and costs no more than a rounding.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tnpde.core.functions.separated import Separated
from tnpde.core.spaces.box import Box
from tnpde.core.spaces.polynomials import Polynomials, polynomials
from tnpde.core.tensors.rounding import permuted, rounded, svd
from tnpde.core.tensors.trees import Shape, Tree, paired
from tnpde.solver.learning.natural import born
from tnpde.solver.learning.natural.explicit import box_of
from tnpde.solver.learning.natural.framework import Design, Model, Tangent

_CHUNK = 2048  # points at a time, so that a node's products stay in the cache


def shape_of(layout: Any, box: Box) -> Shape:
    """From "train", "tree", or nested lists of the box's axes, by number or by symbol."""
    if isinstance(layout, str) and layout in ("train", "tree"):
        return Shape.train(box.dim) if layout == "train" else Shape.nested(range(box.dim))

    def numbered(entry: Any) -> Any:
        if isinstance(entry, list | tuple | range) and len(entry):
            return [numbered(child) for child in entry]
        return box.axis(entry)

    if not isinstance(layout, list | tuple):
        raise ValueError(
            f"model must be 'train', 'tree' or nested lists of axes, not {layout!r:.60}."
        )
    shape = Shape.nested(numbered(layout))
    if sorted(shape.leaves.values()) != list(range(box.dim)):
        raise ValueError(f"A tree must hold each of the {box.dim} axes once, not {layout!r:.100}.")
    return shape


class TensorNetwork(Model):
    """A tensor train or tree over orthonormal polynomials, starting as the constant one.

    Parameters
    ----------
    domain : Box or Parameters
    layout : "train", "tree" or nested lists of axes
        "tree" is the balanced one.
    rank, degree : int
        Those of every node and axis, as far as they can be used.
    seed : int

    Examples
    --------
    >>> tn.natural.TensorNetwork(tn.Box([(0, 1)] * 2), rank=2, degree=3).tangent().dimension
    12
    """

    def __init__(
        self, domain: Any, layout: Any = "train", rank: int = 1, degree: int = 2, seed: int = 0
    ) -> None:
        self.box, self.like = box_of(domain), torch.from_numpy(np.ones(1))
        shape = shape_of(layout, self.box)
        cores = (self.like.view([1] * (2 if isinstance(node, int) else 3)) for node in shape.nodes)
        self.tree = Tree(shape, tuple(cores))
        ranks, sizes = [rank] * len(shape.nodes), [degree + 1] * self.box.dim
        self.tree = self.padded(ranks, sizes, np.random.default_rng(seed)).tree

    def with_tree(self, tree: Tree) -> TensorNetwork:
        """The model with another tree, which must be orthogonal."""
        result = copy(self)
        result.tree, result.like = tree, tree.cores[-1]
        vars(result).pop("axes", None)
        return result

    @cached_property
    def axes(self) -> list[Polynomials]:
        """The polynomials of each axis."""
        sizes = {axis: len(self.tree.cores[k]) for k, axis in self.tree.shape.leaves.items()}
        return [polynomials(law, sizes[axis]) for axis, law in enumerate(self.box.laws)]

    def features(self, unit: Tensor) -> list[Tensor]:
        """The values of each axis's polynomials at points of the unit box."""
        return [axis(x).contiguous() for axis, x in zip(self.axes, unit.T, strict=True)]

    def values(self, unit: Tensor) -> Tensor:
        return torch.cat(
            [self.tree.bases(self.features(chunk))[-1].T for chunk in unit.split(4 * _CHUNK)]
        )

    def tangent(self) -> TreeTangent:
        return TreeTangent(self)

    def padded(
        self, ranks: Sequence[int], sizes: Sequence[int], rng: np.random.Generator
    ) -> TensorNetwork:
        """The same function with other ranks and sizes, where the tree can use them. New functions
        are random and have no weight yet, but the tangent space reaches beyond them."""
        shape, ranks = self.tree.shape, [*ranks[:-1], self.tree.ranks[-1]]
        for _ in range(3):
            for k, node in enumerate(shape.nodes[:-1]):
                ranks[k] = min(
                    ranks[k],
                    sizes[node] if isinstance(node, int) else ranks[node[0]] * ranks[node[1]],
                )
            for k, left, right in reversed(shape.inner):
                ranks[left] = min(ranks[left], ranks[k] * ranks[right])
                ranks[right] = min(ranks[right], ranks[k] * ranks[left])
        cores = []
        for k, (node, core) in enumerate(
            zip(shape.nodes, self.tree.rounded(0.0, ranks).cores, strict=True)
        ):
            wanted = [sizes[node]] if isinstance(node, int) else [ranks[child] for child in node]
            gaps = [
                gap
                for new, old in zip(wanted[::-1], core.shape[-2::-1], strict=True)
                for gap in (0, new - old)
            ]
            matrix = pad(core, (0, 0, *gaps)).flatten(0, -2)
            if ranks[k] > matrix.shape[1]:
                # Low indices are the smooth and the leading functions, which matter most.
                decay = 1.0 + np.indices(wanted).sum(0).reshape(-1, 1)
                count = ranks[k] - matrix.shape[1]
                noise = matrix.new_tensor(rng.standard_normal((len(matrix), count)) / decay)
                whole = torch.linalg.qr(torch.cat([matrix, noise], 1)).Q
                extra = whole[:, matrix.shape[1] :]
                matrix = torch.cat([matrix, extra], 1)
            cores.append(matrix.unflatten(0, wanted))
        return self.with_tree(Tree(shape, tuple(cores)).orthogonal())

    def separated(self, tol: float) -> Separated:
        """The model as a train in the order of the axes, after one that numbers the outputs."""
        train, order = self.tree.to_train(tol / max(1, self.box.dim) ** 0.5)
        train = permuted(rounded(train, tol), [0, *(1 + np.argsort(order)).tolist()])
        partitions = [polynomials(None, train.modes[0]), *self.axes]
        axes = tuple(range(self.box.dim + 1))
        return Separated(axes, tuple(basis.partition for basis in partitions), train)

    def __repr__(self) -> str:
        degree = max(axis.size for axis in self.axes) - 1
        rank = max(self.tree.ranks[:-1], default=1)
        return f"TensorNetwork({self.box}, rank {rank}, degree {degree})"


class TreeTangent(Tangent):
    model: TensorNetwork

    def __init__(self, model: TensorNetwork) -> None:
        self.model, self.tree = model, model.tree
        self.isometries, self.factors = self.tree.complements
        self.matrices = [core.flatten(0, -2) for core in self.tree.cores]
        self.shapes = [
            (len(m), isometry.shape[-1])
            for m, isometry in zip(self.matrices, self.isometries, strict=True)
        ]
        self.sizes = [
            (rows - m.shape[1]) * r for m, (rows, r) in zip(self.matrices, self.shapes, strict=True)
        ]
        self.sizes[-1] = self.shapes[-1][0]  # one point gives all the outputs
        self.dimension = sum(self.sizes)
        values = torch.cat([svd(factor)[1] for factor in self.factors]) ** 2
        self.eigenvalues = float(values[values > 1e-28 * values.max()].min()), float(values.max())

    def split(self, direction: Tensor) -> list[Tensor]:
        blocks = direction.split([rows * r for rows, r in self.shapes])
        return [block.view(shape) for block, shape in zip(blocks, self.shapes, strict=True)]

    def gauged(self, blocks: Sequence[Tensor]) -> list[Tensor]:
        """Without the changes that only mix a node's own functions."""
        pairs = zip(self.matrices[:-1], blocks, strict=False)
        return [*(block - core @ (core.T @ block) for core, block in pairs), blocks[-1]]

    def design(self, unit: Tensor) -> Design:
        return _TreeDesign(self, unit)

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        counts = np.diff(np.r_[0 : count : 2 * _CHUNK, count])
        return torch.cat(
            [born.draw(self.tree, self.model.axes, self.sizes, n, rng) for n in counts]
        )

    def gramian(self, direction: Tensor) -> Tensor:
        pairs = zip(self.split(direction), self.factors, strict=True)
        return torch.cat([(block @ factor.T @ factor).flatten() for block, factor in pairs])

    def displaced(self, direction: Tensor) -> Tree:
        """The tree plus a direction, exactly, at twice the ranks: each node passes up its own
        functions, and the direction's part below it."""
        cores, changes = [], self.gauged(self.split(direction))
        for node, core, change in zip(self.tree.shape.nodes, self.tree.cores, changes, strict=True):
            both = torch.cat([core, change.unflatten(0, core.shape[:-1])], -1)
            if isinstance(node, tuple):
                (a, b, r), (left, right) = core.shape, (self.isometries[child] for child in node)
                both = pad(both, (0, 0, 0, right.shape[2], 0, left.shape[2]))
                both[a:, :b, r:], both[:a, b:, r:] = left.permute(2, 1, 0), right.permute(1, 2, 0)
            cores.append(both)
        return Tree(self.tree.shape, (*cores[:-1], cores[-1].unflatten(-1, (2, -1)).sum(-2)))

    def moved(self, direction: Tensor) -> TensorNetwork:
        return self.model.with_tree(self.displaced(direction).rounded(0.0, self.tree.ranks))


@dataclass(frozen=True)
class Rounding:
    """The retraction that rounds a tensor network, and so adapts its ranks.

    Parameters
    ----------
    tol : float
        The relative L2 error of each rounding.

    Examples
    --------
    >>> tn.natural.Scheme(retraction=tn.natural.Rounding(1e-6)).retraction
    Rounding(tol=1e-06)
    """

    tol: float

    def __call__(self, tangent: Tangent, direction: Tensor) -> Model:
        if not isinstance(tangent, TreeTangent):
            raise TypeError("Rounding retracts tensor networks only.")
        model = tangent.model.with_tree(tangent.displaced(direction).rounded(self.tol))
        ranks, sizes = model.tree.ranks, [axis.size for axis in model.axes]
        return model.padded([rank + 1 for rank in ranks], sizes, np.random.default_rng(ranks))


class _TreeDesign(Design):
    """Values are kept with the points last, in chunks."""

    def __init__(self, tangent: TreeTangent, unit: Tensor) -> None:
        self.tangent, self.shape = tangent, tangent.tree.shape
        self.size = sum(rows * r for rows, r in tangent.shapes)
        features = map(tangent.model.features, unit.split(_CHUNK))
        self.chunks = [(chunk, tangent.tree.bases(chunk)) for chunk in features]

    def _rows(self, k: int, features: Sequence[Tensor], bases: Sequence[Tensor]) -> Tensor:
        node = self.shape.nodes[k]
        return features[node] if isinstance(node, int) else paired(bases[node[0]], bases[node[1]])

    def __call__(self, direction: Tensor) -> Tensor:
        changes, results = self.tangent.gauged(self.tangent.split(direction)), []
        for features, bases in self.chunks:
            parts: list[Tensor] = []
            for k, node in enumerate(self.shape.nodes):
                part = changes[k].T @ self._rows(k, features, bases)
                for child, sibling in () if isinstance(node, int) else (node, node[::-1]):
                    part.addmm_(
                        self.tangent.isometries[child].flatten(1),
                        paired(bases[sibling], parts[child]),
                    )
                parts.append(part)
            results.append(parts[-1].T)
        return torch.cat(results)

    def adjoint(self, values: Tensor) -> Tensor:
        blocks = [values.new_zeros(shape) for shape in self.tangent.shapes]
        for (features, bases), chunk in zip(self.chunks, values.split(_CHUNK), strict=True):
            falling = {len(blocks) - 1: chunk.T.contiguous()}
            for k, node in reversed(list(enumerate(self.shape.nodes))):
                above = falling.pop(k)
                blocks[k].addmm_(self._rows(k, features, bases), above.T)
                for child, sibling in () if isinstance(node, int) else (node, node[::-1]):
                    isometry = self.tangent.isometries[child]
                    falling[child] = isometry.flatten(0, 1).T @ paired(above, bases[sibling])
        return torch.cat([block.flatten() for block in self.tangent.gauged(blocks)])

    def christoffel(self) -> Tensor:
        root, results = len(self.shape.nodes) - 1, []
        for features, bases in self.chunks:
            falling, total = {root: self.tangent.factors[root][None]}, 0 * bases[0][0]
            for k, node in reversed(list(enumerate(self.shape.nodes))):
                above, squares = falling.pop(k), self._rows(k, features, bases).square().sum(0)
                if k < root:
                    squares = (squares - bases[k].square().sum(0)).clamp(
                        min=0
                    ) * above.square().sum((1, 2))
                total = total + squares
                for child, sibling in () if isinstance(node, int) else (node, node[::-1]):
                    falling[child] = above @ torch.einsum(
                        "psj,sn->npj", self.tangent.isometries[child], bases[sibling]
                    )
            results.append(total)
        return torch.cat(results)
