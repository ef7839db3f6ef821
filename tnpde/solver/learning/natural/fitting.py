"""Least squares on a store of evaluations, each of which is paid for once."""

import math
from abc import abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from tnpde.core.context import Context
from tnpde.core.fields.cross import Request
from tnpde.core.fields.field import as_field
from tnpde.core.functions.function import Function
from tnpde.solver.learning.natural.descent import Descent, Scheme
from tnpde.solver.learning.natural.framework import Loss, Model, Quadratic, Tangent
from tnpde.solver.learning.natural.growth import Growth
from tnpde.solver.learning.natural.objectives import Misfit
from tnpde.solver.learning.natural.samples import Sample
from tnpde.solver.learning.natural.tensor_networks import TensorNetwork


class Store(Loss):
    """Points with the target's values over ``scale``.

    The batches come from different densities. Each point is weighted by one over their sum, which
    keeps the estimate unbiased and as stable as the latest batch alone would be.
    """

    def __init__(self, points: Tensor, values: Tensor, scale: float) -> None:
        self.points, self.values, self.scale = points, values / scale, scale
        self.density = torch.full_like(values, len(values))
        self._plain = len(values)
        self._optimal: list[tuple[Tangent, int]] = []

    def __len__(self) -> int:
        return len(self.points)

    def add(self, tangent: Tangent, sample: Sample, values: Tensor, optimal: int) -> None:
        """A batch of which that many are optimal for the tangent space, and the others plain."""

        def density(space: Tangent, count: int, points: Tensor) -> Tensor:
            return count * space.design(points).christoffel() / space.dimension

        earlier = self._plain + sum(density(space, n, sample.points) for space, n in self._optimal)
        self.density += len(sample) - optimal
        self._plain += len(sample) - optimal
        if optimal:
            self.density += density(tangent, optimal, self.points)
            self._optimal.append((tangent, optimal))
        self.density = torch.cat([self.density, earlier + 1 / sample.weights])
        self.points = torch.cat([self.points, sample.points])
        self.values = torch.cat([self.values, values])

    def anchor(self, tangent: Tangent, points: Tensor, values: Tensor) -> None:
        """Add points at which the model must be right, though they weigh next to nothing in L2.
        Each outweighs by thirty times what the other points say of the value there."""
        self.density = torch.cat([self.density, tangent.design(points).christoffel() / 30])
        self.points = torch.cat([self.points, points])
        self.values = torch.cat([self.values, values])

    def at(self, model: Model, unit: Tensor) -> Quadratic:
        return Misfit(self.values[:, None])


class _OnStore(Descent):
    loss: Store

    def sample(self, tangent: Tangent) -> Sample:
        store = self.loss
        return Sample(store.points, 1 / store.density, tangent.design(store.points))


class Fit(Growth):
    def __init__(
        self,
        model: Model,
        store: Store,
        scheme: Scheme,
        context: Context,
    ):
        self.store = store
        super().__init__(_OnStore(model, store, scheme, context.seed), context)

    @property
    @abstractmethod
    def evaluations(self) -> int: ...

    def function(self, tol: float, share: float = 0.05) -> Function:
        """The best model, rounded to that share of the tolerance."""
        best, slack = self.best, max(min(max(tol, self.error), 1.0) * share, 1e-14)
        if isinstance(best, TensorNetwork):
            separated = best.separated(slack).integrated([0])
            axes = tuple(axis - 1 for axis in separated.axes)
            separated = replace(separated, axes=axes, error=slack)
        else:
            request = Request(slack, seed=self.context.seed)
            separated = as_field(best, best.box, "The model").separated(request)
        result = Function.of(best.box, separated.scaled(self.store.scale)).to(self.context.device)
        result = result.with_estimate(self.error + separated.error)
        result.evaluations = self.evaluations
        return result

    def settled(self, descents: list[float], loss: float) -> bool:
        most = 6 if isinstance(self.best, TensorNetwork) else 50
        return len(descents) >= most or descents[-1] < loss / 10


def relative_bound(squares: Tensor, size: float) -> float:
    """A relative L2 error from weighted squared misfits and the target's mean square. Their sum
    is raised by two standard errors."""
    spread = float(squares.std()) * math.sqrt(len(squares)) if len(squares) > 1 else 0.0
    if not size:
        return math.inf if squares.any() else 0.0
    return math.sqrt((float(squares.sum()) + 2 * spread) / size)
