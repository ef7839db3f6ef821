"""Fitting a field from evaluations at points of the method's choice."""

import math
from contextlib import suppress
from itertools import product

import numpy as np
import torch
from torch import Tensor

from tnpde.core.context import Context
from tnpde.core.fields.field import Field
from tnpde.core.functions.function import Function
from tnpde.core.limits import MAX_SAMPLES, AccuracyError
from tnpde.core.spaces import search
from tnpde.core.spaces.laws import quantiles, shares
from tnpde.core.spaces.polynomials import polynomials
from tnpde.core.tensors.rounding import pseudoinverse
from tnpde.core.tensors.trees import Tree
from tnpde.solver.learning.natural import samples
from tnpde.solver.learning.natural.descent import Scheme
from tnpde.solver.learning.natural.fitting import Fit, Store, relative_bound
from tnpde.solver.learning.natural.framework import Model
from tnpde.solver.learning.natural.samples import Sample
from tnpde.solver.learning.natural.tensor_networks import TensorNetwork

_MISSED_PEAK = (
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


def pointwise_error(function: Function, points: Tensor, values: Tensor) -> float:
    """The least ``tol`` at which a function's values at these unit points keep the contract: to
    within 100 ``tol`` of the largest value, and a tenth of it. The tails of laws do not count."""
    laws = function.box.laws
    share = shares(laws, points.cpu().numpy())[:, [bool(law) for law in laws]]
    likely = torch.from_numpy((abs(share - 0.5) < 0.49).all(1)).to(points.device)
    top, points, values = values.abs().max(), points[likely], values[likely]
    if not values.any():
        return 0.0
    misfits = (function.at_unit(points) - values) / top
    if (width := 10 * function.error_estimate**2) > 1e-3:
        # A jump is smeared over about that width, within which the function passes the target's
        # value. It never reaches that of a peak which it has lost.
        for axis, step in product(range(len(laws)), (-1, -0.5, -0.2, 0.2, 0.5, 1)):
            if len(rows := (misfits.abs() > 0.1).nonzero()[:, 0]):
                near = points[rows]
                near[:, axis] = (near[:, axis] + step * width).clamp(0, 1)
                beyond = (function.at_unit(near) - values[rows]) / top * misfits[rows].sign()
                misfits[rows] *= beyond > 0.1
    return misfit / 100 if (misfit := float(misfits.abs().max())) <= 0.1 else 1.0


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
        self._searched = self._missed_peak = self._retry = False
        self._tol = 1.0
        points = model.draw(min(200, max(budget // 4, 1)), rng)
        values = self.field.at(points)
        while not values.any() and self.evaluations < min(30_000, budget / 2):
            points = model.draw(min(self.evaluations, budget - self.evaluations), rng)
            values = self.field.at(points)
        if not values.any():
            raise AccuracyError(
                f"{field.name} was zero at all {self.evaluations:,} samples, so it may hide a "
                f"narrow peak. Fit it on a smaller domain, or pass the number 0 if it is zero."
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
        weights = pseudoinverse(three / sizes, rtol=1e-6) @ store.values / sizes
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
        count = max(300, len(self.store) // 8 * (not self._searched))
        count = min(count, self.budget - self.evaluations)
        if count < 20:
            return math.inf
        sample, values = self._drawn(count)
        misfits = self.descent.model.values(sample.points)[:, 0] - values
        return relative_bound(sample.weights * misfits**2, float(sample.weights @ values**2))

    def run(self, tol: float) -> Function:
        self._tol = tol
        return super().run(tol)

    def function(self, tol: float, share: float = 0.05) -> Function:
        if self.error <= tol and not self._searched:
            self._searched = True
            with suppress(_Spent):
                self._search()
        seen = zip(
            (self.store.points, self.store.values * self.store.scale), *self._probes, strict=True
        )
        points, values = map(torch.cat, seen)
        for rounding in (share, share * 1e-5):  # what is slight in L2 may be much at a corner
            result = super().function(tol, rounding)
            error = pointwise_error(result, points, values)
            self._missed_peak = error > max(result.error_estimate, tol)
            if not (self._missed_peak and isinstance(self.best, TensorNetwork)):
                break
        return result.with_estimate(max(result.error_estimate, error))

    def _probe(self, unit: np.ndarray) -> np.ndarray:
        """The target's values at points that are no random sample."""
        if self.evaluations + len(unit) > self.budget or self.context.deadline.passed:
            raise _Spent
        points = self.store.points.new_tensor(unit)
        self._probes.append((points, self.field.at(points)))
        return self._probes[-1][1].cpu().numpy()

    def _model(self, unit: np.ndarray) -> np.ndarray:
        values = self.best.values(self.store.points.new_tensor(unit))[:, 0]
        return self.store.scale * values.cpu().numpy()

    def _size(self, function: search.Objective) -> search.Objective:
        return lambda x: abs(function(search.bulk(self.field.box.laws, x)))

    def _peak(self) -> np.ndarray:
        """The model's peak, in quantiles. The target is probed there."""
        top = self.store.points[self.store.values.abs().argmax(), None].cpu().numpy()
        peak = search.climb(self._size(self._model), shares(self.field.box.laws, top), 5, 1e-9)
        self._size(self._probe)(peak)
        return peak[0]

    def _anchor(self) -> None:
        """Train on the probes at which the model is furthest from the contract."""
        with suppress(_Spent):
            self._peak()
        if self._probes:
            points, values = map(torch.cat, zip(*self._probes, strict=True))
            model, values = self.descent.model, values / self.store.scale
            misfits = (model.values(points)[:, 0] - values).abs() / values.abs().max()
            worst = misfits.argsort(descending=True)[:16]
            if len(worst := worst[misfits[worst] > min(10 * self._tol, 0.01)]):
                self.store.anchor(model.tangent(), points[worst], values[worst])

    def _search(self) -> None:
        """Probe the target where the best model may be wrong: at the known narrow features, at
        round and at scattered points, at peaks, and uphill on the residual. That takes about a
        fifth more evaluations, and in one or two dimensions enough to see a narrow peak."""
        box, store, rng = self.field.box, self.store, self._rng
        count = 1000 if box.dim <= 2 else self.evaluations // 25
        rounds = search.round_points(box, range(box.dim), count // 2, rng)
        scattered = quantiles(box.laws, search.scatter(rng, count, box.dim))
        points = np.r_[known_features(self.field), rounds, scattered]
        values, starts = self._probe(points), shares(box.laws, points)
        everywhere = np.r_[points, store.points.cpu().numpy()]
        misfits = abs(
            np.r_[values, store.scale * store.values.cpu().numpy()] - self._model(everywhere)
        )
        residual = self._size(lambda unit: self._probe(unit) - self._model(unit))
        start, known = shares(box.laws, everywhere[[misfits.argmax()]]), len(self._probes)
        top = search.climb(residual, start, 6, inset=1e-9)
        # Polynomials err most on the faces, so there a small excess is no sign of a feature.
        (misfit,), peak = residual(top), self._peak()
        (_, here), (_, highest) = self._probes[-2:]
        if abs(top - 0.5).max() > 0.5 - 1e-6 and abs(here) < abs(highest) > 20 * misfit:
            del self._probes[known:-1]
        search.other_peaks(self._size(self._probe), starts, abs(values), peak)

    def prepare(self, error: float, bold: bool) -> None:
        # Where only a peak is off, the model first gets a round at its present size.
        self._retry = self._missed_peak and not self._retry
        if not self._retry:
            super().prepare(error, bold)
        if self.error < 0.01 or self._searched:
            self._anchor()
        dimension = self.descent.model.tangent().dimension
        wanted = max(
            self.descent.scheme.samples or 0,
            _OVERSAMPLING * dimension,
            int(1.3 * (bold and not self._missed_peak) * len(self.store)),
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
            return _MISSED_PEAK
        return self._spent() if self.budget - self.evaluations < 20 else super().diagnosis()
