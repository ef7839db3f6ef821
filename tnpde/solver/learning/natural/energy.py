"""The Dirichlet energy of a random PDE, sampled in the parameters and integrated in space.

The network maps the parameters to coordinates over some functions of space. Those are
orthonormal in the mean operator's energy, so the Euclidean norm of the outputs is that of
H¹₀ ⊗ L²(ρ), and the gradient in it is the residual. The functions of space are the network's
spatial core: each round, they are cut to what it uses and widened by the sampled gradient.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tnpde.core.context import Context
from tnpde.core.functions.function import Function
from tnpde.core.functions.on_mesh import indexed
from tnpde.core.functions.separated import add
from tnpde.core.tensors.rounding import left_singular, rank_within
from tnpde.core.tensors.trees import Tree
from tnpde.solver.discretisation.fem.expansions import (
    AffineProblem,
    coefficients_at,
    combined,
)
from tnpde.solver.discretisation.fem.fresh_solves import FreshSolves, validation_points
from tnpde.solver.learning.natural.descent import Descent, Scheme
from tnpde.solver.learning.natural.framework import Loss, Model, Quadratic
from tnpde.solver.learning.natural.growth import Growth
from tnpde.solver.learning.natural.objectives import Form
from tnpde.solver.learning.natural.tensor_networks import TensorNetwork


class SampledEnergy(Loss):
    """The energy of ``basis @ v(y) + lift(y)``."""

    smoothness = 2.0

    def __init__(self, affine: AffineProblem, basis: np.ndarray) -> None:
        self.affine, self.basis, self.columns = affine, basis, np.c_[basis, affine.lifts]
        self._applied = affine.applied(self.columns)
        self._projected = basis.T @ self._applied

    def _coefficients(self, unit: Tensor) -> list[np.ndarray]:
        y, affine = unit.cpu().numpy(), self.affine
        return [coefficients_at(role, y) for role in (affine.forms, affine.sources, affine.data)]

    def at(self, model: Model, unit: Tensor) -> Quadratic:
        (forms, sources, data), size = self._coefficients(unit), self.basis.shape[1]
        loads = self.basis.T @ self.affine.loads @ sources
        loads -= np.einsum(
            "kn,kmh,hn->mn", forms, self._projected[:, :, size:], data, optimize=True
        )
        return Form(*map(unit.new_tensor, (forms.T, self._projected[:, :, :size], loads.T)))

    def outputs(self, model: Model, unit: Tensor) -> np.ndarray:
        """The coordinates ``(columns, N)`` of the model with its lift."""
        return np.r_[model.values(unit).T.cpu().numpy(), self._coefficients(unit)[2]]

    def gradient(self, model: Model, unit: Tensor) -> np.ndarray:
        """The whole of it, in all the functions of space: ``(size, N)``."""
        (forms, sources, _), outputs = self._coefficients(unit), self.outputs(model, unit)
        residuals = sum(
            matrix @ (outputs * weights)
            for matrix, weights in zip(self._applied, forms, strict=True)
        )
        return self.affine.inverse(residuals - self.affine.loads @ sources)


def _energy(affine: AffineProblem, columns: np.ndarray) -> float:
    if (total := float((columns * (affine.mean @ columns)).sum())) < 0:
        raise ValueError(
            "NaturalGradient minimises the energy, but this operator is indefinite and its energy "
            "has no minimum. Use Galerkin()."
        )
    return total


def _orthonormal(affine: AffineProblem, columns: np.ndarray, floor: float) -> np.ndarray:
    """The leading combinations of the columns, down to the energy norm ``floor``."""
    values, vectors = np.linalg.eigh(columns.T @ (affine.mean @ columns))
    keep = values > max(floor**2, 1e-12 * values[-1], 0.0)
    return (columns @ (vectors[:, keep] / np.sqrt(values[keep])))[:, ::-1]


class EnergyFit(Growth):
    """``floor`` is the error of the space itself. Training never sees a solution; solves at a few
    parameters only measure the error."""

    def __init__(
        self,
        affine: AffineProblem,
        model: TensorNetwork,
        scheme: Scheme,
        floor: float,
        context: Context,
    ) -> None:
        seed = context.seed
        self.affine, self.floor, self._rng = affine, floor, np.random.default_rng([seed, 1])
        y = affine.discrete.draw(8, self._rng)
        start = SampledEnergy(affine, affine.loads[:, :0])
        empty = self._with_root(model, model.tree.cores[-1][..., :0])
        self.loss = SampledEnergy(
            affine,
            _orthonormal(affine, start.gradient(empty, model.like.new_tensor(y)), 0.0)[:, :1],
        )
        self._losses: dict[int, SampledEnergy] = {}
        self._checks = FreshSolves(
            affine.discrete, *validation_points(affine.discrete, 24, self._rng)
        )
        root = 1e-9 * model.tree.cores[-1][..., : self.loss.basis.shape[1]]
        super().__init__(Descent(self._with_root(model, root), self.loss, scheme, seed), context)

    @staticmethod
    def _with_root(model: TensorNetwork, root: Tensor) -> TensorNetwork:
        return model.with_tree(Tree(model.tree.shape, (*model.tree.cores[:-1], root)))

    def measure(self) -> float:
        checks, model = self._checks, self.descent.model
        self._losses[id(model)] = self.loss
        columns = self.loss.columns @ self.loss.outputs(model, model.like.new_tensor(checks.y))
        return self.floor + checks.error(checks.inside.jets[()] @ columns)

    def prepare(self, error: float, bold: bool) -> None:
        model, affine = self.descent.model, self.affine
        assert isinstance(model, TensorNetwork)
        root, size = model.tree.cores[-1], float(model.tree.cores[-1].norm())
        points = model.draw(64 + 4 * root.shape[-1], self._rng)
        gradient = self.loss.gradient(model, points) / math.sqrt(len(points))
        misfit = math.sqrt(_energy(affine, gradient))
        vectors, values = left_singular(root.flatten(0, -2).T)
        used = vectors[:, : rank_within(values**2, (misfit / 10) ** 2)]
        kept = self.loss.basis @ used.cpu().numpy()
        for _ in range(2):
            gradient -= kept @ (kept.T @ (affine.mean @ gradient))
        extra = _orthonormal(affine, gradient, misfit / 20)[:, : 3 + kept.shape[1] // 2]
        self.loss = self.descent.loss = SampledEnergy(affine, np.c_[kept, extra])
        self.descent.model = self._with_root(
            model, torch.nn.functional.pad(root @ used, (0, extra.shape[1]))
        )
        super().prepare(misfit / size, bold)

    def settled(self, descents: list[float], loss: float) -> bool:
        return len(descents) >= 8 or descents[-1] < descents[0] / 10

    def _gradient_sizes(self, loss: SampledEnergy, y: np.ndarray) -> np.ndarray:
        points = self.best.like.new_tensor(y)
        gradients = (loss.gradient(self.best, batch) for batch in points.split(128))
        return np.concatenate([(g * (self.affine.mean @ g)).sum(0) for g in gradients])

    def function(self, tol: float) -> Function:
        """The best model, as one train, with its error measured at fresh parameters."""
        assert isinstance(self.best, TensorNetwork)
        affine = self.affine
        loss = self._losses[id(self.best)]
        box = self.affine.discrete.equation.box
        network, eye = self.best.separated(tol / 30).to("cpu"), np.eye(loss.columns.shape[1])
        size = loss.basis.shape[1]
        first = torch.from_numpy(eye[:, :size])
        network = indexed(
            network.train.mapped([first, *[None] * len(box.random)]),
            box.random,
            network.partitions[1:],
        )
        weights = add([network, replace(combined(eye[size:], affine.data), error=0.0)])
        result = affine.discrete.space.function(box, loss.columns, weights)
        suspects = validation_points(
            affine.discrete, 32, self._rng, partial(self._gradient_sizes, loss)
        )
        return result.with_estimate(
            self.floor + FreshSolves(affine.discrete, *suspects).error_of(result)
        )
