"""Least squares on given data, validated on a part that is held out."""

import numpy as np
from torch import Tensor

from tnpde.core.context import Context
from tnpde.core.estimate import SAFETY
from tnpde.core.spaces.laws import shares
from tnpde.solver.learning.natural.descent import Scheme
from tnpde.solver.learning.natural.fitting import Fit, Store, relative_bound
from tnpde.solver.learning.natural.framework import Model
from tnpde.solver.learning.natural.tensor_networks import TensorNetwork


class DataFit(Fit):
    """Fits given data, and measures the error on some of them that it holds out."""

    def __init__(
        self,
        points: Tensor,
        values: Tensor,
        model: Model,
        scheme: Scheme,
        context: Context,
    ) -> None:
        rng = np.random.default_rng([context.seed, 1])
        weights, sizes = _held_out(shares(model.box.laws, points.cpu().numpy()), rng)
        held = (share := values.new_tensor(weights)) > 0
        scale = (float(values.abs().max()) if isinstance(model, TensorNetwork) else 0.0) or 1.0
        self._held, self._values = (points[held], values[held] / scale, share[held]), values / scale
        super().__init__(model, Store(points[~held], values[~held], scale), scheme, context)
        self._sliced = bool(sizes)
        for axis, size in sizes.items():  # a higher degree would be free between the slices
            self.max_sizes[axis] = min(self.max_sizes[axis], size)

    @property
    def evaluations(self) -> int:
        return len(self._values)

    def measure(self) -> float:
        points, values, weights = self._held
        misfits = self.descent.model.values(points)[:, 0] - values
        error = relative_bound(weights * misfits**2, size := float(self._values.square().mean()))
        if not self._sliced:
            return error
        # A few slices may all miss a front, which then shows in the misfit on the others.
        misfits = self.descent.model.values(self.store.points)[:, 0] - self.store.values
        return SAFETY * max(error, relative_bound(misfits**2 / len(misfits), size))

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
        part = "slices" if self._sliced else "fifth"
        remedy = " at other coordinates" * self._sliced
        return (
            f"on the held-out {part} of the {self.evaluations:,} data the error stopped falling. "
            f"They are noisy or too few. Add data{remedy}"
        )


def _levels(x: np.ndarray) -> np.ndarray:
    """The number of each coordinate's cluster, in rising order. A gap parts two clusters unless
    it is far shorter than that in which a typical place lies."""
    values, index = np.unique(x, return_inverse=True)
    gaps = np.diff(values)
    least = gaps @ gaps / (gaps.sum() or 1.0) / 5
    while True:
        levels = np.r_[0, np.cumsum(gaps > least)][index]
        counts = np.bincount(levels)
        # A cluster that holds most of the data, and is not narrow, has structure of its own.
        if counts.max() <= len(x) / 3 or np.ptp(x[levels == counts.argmax()]) <= least:
            return levels
        least /= 2


def _held_out(points: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, dict[int, int]]:
    """Weights that estimate a mean square from the points to hold out, and are zero at the others;
    and for each axis with few distinct coordinates, how many of those are left to fit.

    A point vouches only for places that are as far from the training data as it is. So on such an
    axis whole slices are held out, among them those next to the ends, where polynomials err most.
    The errors of the axes add in squares.
    """
    distinct, index = np.unique(points, axis=0, return_inverse=True)
    index, weights, sizes = index.ravel(), np.zeros(len(points)), {}
    levels = dict(enumerate(map(_levels, distinct.T)))
    levels = {axis: level for axis, level in levels.items() if level.max() < len(distinct) / 3}
    for axis, level in levels.items():
        last = int(level.max())
        count = max(1 + (last > 8), round(last * min(0.2, 0.4 / len(levels))))
        chosen = np.linspace(1, max(last - 1, 1), count).round()
        held = np.isin(level, chosen)[index]
        if held.any() and (~held & (weights == 0)).sum() > 1:
            weights += held / held.sum()
        sizes[axis] = len(np.unique(points[~held, axis]))
    if len(levels) < points.shape[1] or not weights.any():
        # Copies of a point stay together: one in the fit would vouch for one that is held out.
        share = 10 if weights.any() else 5
        held = (rng.permutation(len(distinct)) < max(len(distinct) // share, 2))[index]
        weights += held / held.sum()
    return weights, sizes
