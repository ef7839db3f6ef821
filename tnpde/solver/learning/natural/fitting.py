"""Least squares on a store of evaluations, each of which is paid for once."""

import math
from abc import abstractmethod
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tnpde.core.context import Context
from tnpde.core.fields.cross import Request
from tnpde.core.fields.field import Field, as_field
from tnpde.core.functions.function import Function
from tnpde.core.limits import MAX_SAMPLES, AccuracyError
from tnpde.core.spaces import search
from tnpde.core.spaces.laws import quantiles, shares
from tnpde.core.spaces.polynomials import polynomials
from tnpde.core.tensors.trees import Tree
from tnpde.solver.learning.natural import samples
from tnpde.solver.learning.natural.descent import Descent, Scheme
from tnpde.solver.learning.natural.framework import Loss, Model, Quadratic, Tangent
from tnpde.solver.learning.natural.growth import Growth
from tnpde.solver.learning.natural.objectives import Misfit
from tnpde.solver.learning.natural.samples import Sample
from tnpde.solver.learning.natural.tensor_networks import TensorNetwork

MISSED_PEAK = (
    "the target has a narrow peak, a jump or a singularity, at which the fit is wrong. Pass it as "
    "a SymPy expression without a method, or fit it on a smaller domain"
)
_OVERSAMPLING = 6  # stored points for each dimension of the tangent space


class _Spent(Exception):
    """No evaluations, or no time, are left for a search."""


def known_features(field: Field) -> np.ndarray:
    """The points ``(N, d)`` of the unit box at which a field is known to have a narrow feature."""
    hints = field.hints(thorough=True)
    points = search.bulk(field.box.laws, np.full((len(hints), field.box.dim), 0.5))
    points[:, list(field.axes)] = hints
    return points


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


def relative_bound(squares: Tensor, size: float) -> float:
    """A relative L2 error from weighted squared misfits and the target's mean square. Their sum
    is raised by two standard errors."""
    spread = float(squares.std()) * math.sqrt(len(squares)) if len(squares) > 1 else 0.0
    if not size:
        return math.inf if squares.any() else 0.0
    return math.sqrt((float(squares.sum()) + 2 * spread) / size)


def pointwise_error(function: Function, points: Tensor, values: Tensor) -> float:
    """The least ``tol`` at which a function's values at these unit points keep the contract: to
    within 100 ``tol`` of the largest value, and a tenth of it. The far tails of laws do not count."""
    share = shares(function.box.laws, points.cpu().numpy())[:, [bool(x) for x in function.box.laws]]
    likely = torch.from_numpy((abs(share - 0.5) < 0.49).all(1)).to(points.device)
    if not values[likely].any():
        return 0.0
    misfit = float(
        (function.at_unit(points[likely]) - values[likely]).abs().max() / values.abs().max()
    )
    return misfit / 100 if misfit <= 0.1 else 1.0


class SampledFit(Fit):
    """Fits a field from points that it chooses. Each new batch first measures the error of the
    model that has not seen it, and then joins the store. The result is held to every value seen,
    and to those of a search for what the samples miss."""

    def __init__(
        self,
        field: Field,
        model: Model,
        scheme: Scheme,
        budget: int,
        context: Context,
    ) -> None:
        self.field, self.budget, self._before = field, min(budget, MAX_SAMPLES), field.evaluations
        self._rng = rng = np.random.default_rng([context.seed, 1])
        self._probes: list[tuple[Tensor, Tensor]] = []
        self._missed_peak = False
        points = model.draw(min(200, max(budget // 4, 1)), rng)
        values = self.field.at(points)
        while not values.any() and self.evaluations < min(30_000, budget / 2):
            points = model.draw(min(self.evaluations, budget - self.evaluations), rng)
            values = self.field.at(points)
        if not values.any():
            raise AccuracyError(
                f"{field.name} was zero at all {self.evaluations:,} samples, so it may hide a narrow "
                f"peak. Fit it on a smaller domain, or pass the number 0 if it is zero."
            )
        scale = float(values.abs().max()) if isinstance(model, TensorNetwork) else 1.0
        super().__init__(model, Store(points, values, scale), scheme, context)
        if isinstance(model, TensorNetwork) and self.evaluations + 40 * model.box.dim < budget / 2:
            self.descent.model = self._start_of(model)

    @property
    def evaluations(self) -> int:
        return self.field.evaluations - self._before

    def _line(self, pivot: Tensor, axis: int) -> Tensor:
        """Rough coefficients of the target along one axis through a point."""
        for size in (8, 24, 48):
            basis = polynomials(self.field.box.laws[axis], size)
            nodes, weights = map(pivot.new_tensor, basis.partition.rule)
            line = pivot.repeat(size, 1)
            line[:, axis] = nodes
            column = basis(nodes) @ (weights * self.field.at(line))
            tails = column.flip(0).square().cumsum(0).flip(0).sqrt()
            level = 0.02 * tails[1] + 1e-12 * tails[0]  # of what varies, or else rounding error
            if tails[-3] < level or self.evaluations > self.budget / 3:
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
        values = self.field.at(sample.points) / self.store.scale
        self.store.add(tangent, sample, values, optimal)
        return sample, values

    def measure(self) -> float:
        count = min(max(300, len(self.store) // 8), self.budget - self.evaluations)
        if count < 20:
            return math.inf
        sample, values = self._drawn(count)
        misfits = self.descent.model.values(sample.points)[:, 0] - values
        return relative_bound(sample.weights * misfits**2, float(sample.weights @ values**2))

    def function(self, tol: float) -> Function:
        if self.error <= tol and not self._probes:
            with suppress(_Spent):
                self._search()
        result, store = super().function(tol), self.store
        seen = zip((store.points, store.values * store.scale), *self._probes, strict=True)
        error = pointwise_error(result, *map(torch.cat, seen))
        self._missed_peak = error > max(result.error_estimate, tol)
        return result.with_estimate(max(result.error_estimate, error))

    def _search(self) -> None:
        """Probe the target where the best model may be wrong: at the known narrow features, at
        round and at scattered points, at peaks, and uphill on the residual. That takes about a
        fifth more evaluations, and in one or two dimensions enough to see a narrow peak."""
        box, field, store, rng = self.field.box, self.field, self.store, self._rng
        laws, like = box.laws, store.points

        def target(unit: np.ndarray) -> np.ndarray:
            if self.evaluations + len(unit) > self.budget or self.context.deadline.passed:
                raise _Spent
            points = like.new_tensor(unit)
            self._probes.append((points, field.at(points)))
            return self._probes[-1][1].cpu().numpy()

        def model(unit: np.ndarray) -> np.ndarray:
            return store.scale * self.best.values(like.new_tensor(unit))[:, 0].cpu().numpy()

        def size(function: search.Objective) -> search.Objective:
            return lambda x: abs(function(search.bulk(laws, x)))

        count = 1000 if box.dim <= 2 else self.evaluations // 20
        rounds = search.round_points(box, range(box.dim), count // 2, rng)
        blind = np.r_[rounds, quantiles(laws, search.scatter(rng, count, box.dim))]
        blind = np.r_[known_features(field), blind]
        values = np.r_[target(blind), store.scale * store.values.cpu().numpy()]
        points = np.r_[blind, like.cpu().numpy()]
        misfits, starts = abs(values - model(points)), shares(laws, points)
        peak = search.local_maxima(size(model), starts, 1, inset=1e-9)
        size(target)(peak)
        residual = size(lambda unit: target(unit) - model(unit))
        search.climb(residual, starts[[misfits.argmax()]], 6, inset=1e-9)
        search.other_peaks(size(target), starts[: len(blind)], abs(values[: len(blind)]), peak[0])

    def prepare(self, error: float, bold: bool) -> None:
        super().prepare(error, bold)
        dimension = self.descent.model.tangent().dimension
        wanted = max(
            self.descent.scheme.samples or 0,
            _OVERSAMPLING * dimension,
            int(1.3 * bold * len(self.store)),
        )
        left = self.budget - self.evaluations - 300
        if left < 0 or len(self.store) + left < 2 * dimension:
            raise AccuracyError.because(self._spent())
        if (count := min(wanted - len(self.store), left)) > 10:
            self._drawn(count)

    def _spent(self) -> str:
        return f"it would take more than max_evaluations={self.budget:,}. Raise max_evaluations"

    def diagnosis(self) -> str:
        if self._missed_peak:
            return MISSED_PEAK
        return self._spent() if self.budget - self.evaluations < 20 else super().diagnosis()
