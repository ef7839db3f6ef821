"""Least squares on a store of evaluations, each of which is paid for once."""

import math
from abc import abstractmethod
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tnpde.core.context import Context
from tnpde.core.fields.cross import Request
from tnpde.core.fields.field import Field, as_field
from tnpde.core.functions.function import Function
from tnpde.core.limits import MAX_SAMPLES, AccuracyError
from tnpde.core.spaces.polynomials import polynomials
from tnpde.core.tensors.trees import Tree
from tnpde.solver.learning.natural import samples
from tnpde.solver.learning.natural.descent import Descent, Scheme
from tnpde.solver.learning.natural.framework import Loss, Model, Quadratic, Tangent
from tnpde.solver.learning.natural.growth import Growth
from tnpde.solver.learning.natural.objectives import Misfit
from tnpde.solver.learning.natural.samples import Sample
from tnpde.solver.learning.natural.tensor_networks import TensorNetwork

_OVERSAMPLING = 6  # stored points for each dimension of the tangent space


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

        def density(own: Tangent, count: int, points: Tensor) -> Tensor:
            return count * own.design(points).christoffel() / own.dimension

        earlier = self._plain + sum(density(own, n, sample.points) for own, n in self._optimal)
        self.density += len(sample) - optimal
        self._plain += len(sample) - optimal
        if optimal:
            self.density += density(tangent, optimal, self.points)
            self._optimal.append((tangent, optimal))
        self.density = torch.cat([self.density, earlier + 1 / sample.weights])
        self.points = torch.cat([self.points, sample.points])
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

    def function(self, tol: float) -> Function:
        best, slack = self.best, min(max(tol, self.error), 1.0) / 20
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


def _bound(weights: Tensor, misfits: Tensor, values: Tensor) -> float:
    """The relative L2 error, with its square raised by two standard errors."""
    squares = weights * misfits**2
    spread = float(squares.std()) * math.sqrt(len(squares)) if len(squares) > 1 else 0.0
    size = float(weights @ values**2)
    if not size:
        return math.inf if squares.any() else 0.0
    return math.sqrt((float(squares.sum()) + 2 * spread) / size)


class SampledFit(Fit):
    """Fits a field from points that it chooses. Each new batch first measures the error of the
    model that has not seen it, and then joins the store."""

    def __init__(
        self,
        field: Field,
        model: Model,
        scheme: Scheme,
        budget: int,
        context: Context,
    ) -> None:
        self.field, self.budget, self._count = field, min(budget, MAX_SAMPLES), 0
        rng = np.random.default_rng([context.seed, 1])
        points = model.draw(min(200, max(budget // 4, 1)), rng)
        values = self._evaluated(points)
        while not values.any() and self._count < min(30_000, budget / 2):
            points = model.draw(min(self._count, budget - self._count), rng)
            values = self._evaluated(points)
        if not values.any():
            raise AccuracyError(
                f"{field.name} was zero at all {self._count:,} samples, so it may hide a narrow "
                f"peak. Fit it on a smaller domain, or pass the number 0 if it is zero."
            )
        scale = float(values.abs().max()) if isinstance(model, TensorNetwork) else 1.0
        super().__init__(model, Store(points, values, scale), scheme, context)
        if isinstance(model, TensorNetwork) and self._count + 40 * model.box.dim < budget / 2:
            self.descent.model = self._start_of(model)

    @property
    def evaluations(self) -> int:
        return self._count

    def _evaluated(self, points: Tensor) -> Tensor:
        self._count += len(points)
        return self.field.at(points)

    def _line(self, pivot: Tensor, axis: int) -> Tensor:
        """Rough coefficients of the target along one axis through a point."""
        for size in (8, 24, 48):
            basis = polynomials(self.field.box.laws[axis], size)
            nodes, weights = map(pivot.new_tensor, basis.partition.rule)
            line = pivot.repeat(size, 1)
            line[:, axis] = nodes
            column = basis(nodes) @ (weights * self._evaluated(line))
            tails = column.flip(0).square().cumsum(0).flip(0).sqrt()
            level = 0.02 * tails[1] + 1e-12 * tails[0]  # of what varies, or else rounding error
            if tails[-3] < level or self._count > self.budget / 3:
                break
        return column[: max(2, int((tails > level / len(pivot) ** 0.5).sum()))]

    def _start_of(self, model: TensorNetwork) -> TensorNetwork:
        """The best combination of the constant, and of the product and the sum that interpolate
        along the lines through the largest sample. A product of many factors is all but
        orthogonal to any other start, and descent would not find it."""
        store, shape = self.store, model.tree.shape
        top = int(store.values.abs().argmax())
        join, cores = store.values.new_zeros(3, 3, 3), []
        join[0, 0, 0] = join[1, 1, 1] = join[0, 2, 2] = join[2, 0, 2] = 1
        for node in shape.nodes:
            if isinstance(node, int):
                line = self._line(store.points[top], node) / (store.scale * store.values[top])
                one = torch.nn.functional.pad(line.new_ones(1), (0, len(line) - 1))
            cores.append(torch.stack([one, line, line - one], 1) if isinstance(node, int) else join)
        three = model.with_tree(Tree(shape, tuple(cores))).values(store.points)
        sizes = three.norm(dim=0).clamp(min=1e-300)
        weights = torch.linalg.pinv(three / sizes, rtol=1e-6) @ store.values / sizes
        return model.with_tree(
            Tree(shape, (*cores[:-1], cores[-1] @ weights[:, None])).rounded(1e-6)
        )

    def _drawn(self, count: int) -> tuple[Sample, Tensor]:
        tangent, rng = self.descent.model.tangent(), self.descent.rng
        sampling = self.descent.scheme.part("sampling")
        optimal = (count - count // 5) * (sampling is samples.optimal)
        sample = (
            samples.mixed(tangent, optimal, count // 5, rng)
            if optimal
            else sampling(tangent, count, rng)
        )
        values = self._evaluated(sample.points) / self.store.scale
        self.store.add(tangent, sample, values, optimal)
        return sample, values

    def measure(self) -> float:
        count = min(max(300, len(self.store) // 8), self.budget - self._count)
        if count < 20:
            return math.inf
        sample, values = self._drawn(count)
        return _bound(
            sample.weights, self.descent.model.values(sample.points)[:, 0] - values, values
        )

    def prepare(self, error: float, bold: bool) -> None:
        super().prepare(error, bold)
        dimension = self.descent.model.tangent().dimension
        wanted = max(
            self.descent.scheme.samples or 0,
            _OVERSAMPLING * dimension,
            int(1.3 * bold * len(self.store)),
        )
        left = self.budget - self._count - 300
        if left < 0 or len(self.store) + left < 2 * dimension:
            raise AccuracyError.because(self._spent())
        if (count := min(wanted - len(self.store), left)) > 10:
            self._drawn(count)

    def _spent(self) -> str:
        return f"it would take more than max_evaluations={self.budget:,}. Raise max_evaluations"

    def diagnosis(self) -> str:
        return self._spent() if self.budget - self._count < 20 else super().diagnosis()


class DataFit(Fit):
    """Fits given data, and measures the error on a fifth of them that it holds out."""

    def __init__(
        self,
        points: Tensor,
        values: Tensor,
        model: Model,
        scheme: Scheme,
        context: Context,
    ) -> None:
        # Copies of a point stay together: one in the fit would vouch for one that is held out.
        distinct, index = points.unique(dim=0, return_inverse=True)
        order = np.random.default_rng([context.seed, 1]).permutation(len(distinct))
        held = torch.from_numpy(order < max(len(order) // 5, 2)).to(points.device)[index]
        kept = ~held
        scale = (float(values.abs().max()) if isinstance(model, TensorNetwork) else 0.0) or 1.0
        self._held, self._total = (points[held], values[held] / scale), len(points)
        super().__init__(model, Store(points[kept], values[kept], scale), scheme, context)

    @property
    def evaluations(self) -> int:
        return self._total

    def measure(self) -> float:
        points, values = self._held
        return _bound(
            torch.ones_like(values), self.descent.model.values(points)[:, 0] - values, values
        )

    def prepare(self, error: float, bold: bool) -> None:
        before = self.descent.model
        super().prepare(error, bold)
        for _ in range(4):  # too many unknowns would fit the sample and not the function
            if 2 * self.descent.model.tangent().dimension <= len(self.store):
                return
            self.descent.model, error = before, 3 * error
            super().prepare(error, False)
        self.descent.model = before

    def diagnosis(self) -> str:
        return (
            f"on the held-out fifth of the {self._total:,} data the error stopped falling. They "
            f"are noisy or too few. Add data"
        )
