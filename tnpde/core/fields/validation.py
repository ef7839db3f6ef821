"""Checking an approximation: its L2 error on fresh samples, and its values at the peaks."""

import math

import numpy as np
import torch

from tnpde.core.functions.separated import Separated
from tnpde.core.spaces import legendre
from tnpde.core.spaces.laws import Laws, quantiles, shares
from tnpde.core.spaces.search import Objective, bulk, climb, other_peaks
from tnpde.core.tensors.modes import mode_vectors

_RADII = 4.0 ** -np.arange(1, 9)
_MAX_PEAKS = 64
_TEMPERING = np.r_[2 ** -np.arange(1, 4.6, 0.5), 0]


class PeakSearch:
    """The ``peaks`` of a function, through which cross approximation interpolates.

    At first they are the ``hints`` and the highest that the ``samples`` lead to. Each costs rank
    in every sweep, so ``suspects`` and other peaks join them only once they prove to be missed.
    """

    def __init__(
        self,
        function: Objective,
        laws: Laws,
        samples: np.ndarray,
        hints: np.ndarray | None,
        suspects: np.ndarray | None,
    ) -> None:
        self.function, self.laws, self.suspects = function, laws, suspects
        hints = samples[:0] if hints is None else hints
        starts = shares(laws, np.r_[samples, hints, samples[:0] if suspects is None else suspects])
        sizes = self._size(starts)
        tops = climb(self._size, starts[np.argsort(-sizes)[: 1 + (len(laws) < 100)]], inset=1e-9)
        self.peaks, self._others = np.r_[hints, bulk(laws, tops)], samples[:0]
        self.height = float(abs(function(self.peaks)).max())
        if suspects is not None:
            self._others = bulk(laws, other_peaks(self._size, starts, sizes, tops[0]))

    def _size(self, shares: np.ndarray) -> np.ndarray:
        return abs(self.function(bulk(self.laws, shares)))

    def extended(self, guess: Separated, worst: np.ndarray, tol: float) -> bool:
        """Whether there are new peaks, which ``guess`` misses though it seems to meet ``tol``.
        ``worst`` are the samples at which it errs most."""
        if self.suspects is None or len(self.peaks) >= _MAX_PEAKS:
            return False

        def residual(points: np.ndarray) -> np.ndarray:
            return abs(self.function(points) - guess(torch.from_numpy(points)).numpy())

        points = np.r_[self._others, self.suspects, worst[:64]]
        misfits, laws, known = residual(points), self.laws, len(self.peaks)
        heights = abs(self.function(points[: len(self._others) + 1]))[:-1]
        # A low peak may be wide, and in high dimension then outweighs a high one.
        lost = self._others[misfits[: len(heights)] > heights / 2 + 1e-13 * self.height]
        order = np.argsort(-misfits)[: min(4, 80 // len(laws))]
        # The tail of a lost feature stands out from the error elsewhere.
        order = order[misfits[order] > max(10 * np.median(misfits), 1e-14 * self.height)]
        tops = climb(lambda x: residual(bulk(laws, x)), shares(laws, points[order]), inset=1e-9)
        points = bulk(laws, np.r_[tops, shares(laws, points[np.argsort(-misfits)[:16]])])
        for point in np.r_[
            lost, points[residual(points) > min(1e4 * tol + 1e-9, 0.1) * self.height]
        ]:
            if abs(self.peaks - point).max(1).min() > 1e-3:
                self.peaks = np.r_[self.peaks, [point]]
        return len(self.peaks) > known


def validate(
    function: Objective,
    guess: Separated,
    laws: Laws,
    peaks: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> tuple[float, np.ndarray]:
    """The relative L2 error of ``guess``, and the samples in order of their share in it.

    Uniform points miss the mass of a narrow function, so this is importance sampling from a
    mixture: the uniform law, the product of the marginals of ``guess²``, and nested boxes
    around each of the ``peaks``. All are drawn as quantiles of the ``laws``.
    """
    dim, peaks = len(guess.axes), shares(laws, peaks)
    cells = [
        _marginal(guess, site, columns) for site, columns in enumerate(mode_vectors(guess.train))
    ]
    low = np.clip(peaks[:, None] - _RADII[:, None], 0, 1).reshape(-1, dim)
    high = np.clip(peaks[:, None] + _RADII[:, None], 0, 1).reshape(-1, dim)
    half, each = count // 2, 16
    boxed = low[:, None] + (high - low)[:, None] * rng.random((len(low), each, dim))
    drawn = np.column_stack([np.interp(rng.random(half), cdf, edges) for edges, cdf in cells])
    points = np.r_[rng.random((half, dim)), drawn, boxed.reshape(-1, dim)].clip(1e-15, 1 - 1e-15)

    # Each sample's weight is one over the summed densities of all the samples.
    marginal = np.full(len(points), math.log(half))
    for x, (edges, cdf) in zip(points.T, cells, strict=True):
        marginal += np.log(np.diff(cdf) / np.diff(edges))[np.searchsorted(edges[1:-1], x)]
    density = np.logaddexp(math.log(half), marginal)
    for a, b in zip(low, high, strict=True):
        inside = ((points >= a) & (points <= b)).all(1)
        density[inside] = np.logaddexp(density[inside], math.log(each) - np.log(b - a).sum())

    points = quantiles(laws, points)
    misfit = abs(function(points) - guess(torch.from_numpy(points)).numpy())
    with np.errstate(divide="ignore"):
        parts = 2 * np.log(misfit) - density
    log_error = np.logaddexp.reduce(parts) / 2
    error = 0.0 if log_error == -math.inf else math.exp(min(700.0, log_error - guess.log_norm))
    return error, points[np.argsort(-parts)]


def mean_misfit(
    function: Objective, guess: Separated, laws: Laws, rng: np.random.Generator, count: int = 256
) -> float:
    """The size of the mean of ``function - guess``, raised by its standard error.

    A part that is too wide and low for L2 to see may hold much of the mean. So this is importance
    sampling from ever flatter powers of the marginals of ``guess²``, down to the uniform law.
    """
    cells = [_marginal(guess, k, v, 1e-30) for k, v in enumerate(mode_vectors(guess.train))]
    points = np.empty((len(_TEMPERING), count, len(cells)))
    logs = np.zeros((len(_TEMPERING), len(_TEMPERING) * count))
    for axis, (edges, cdf) in enumerate(cells):
        widths = np.diff(edges)
        densities = (np.diff(cdf).clip(min=1e-20) / widths) ** _TEMPERING[:, None]
        densities /= (densities @ widths)[:, None]
        for row, density in zip(points, densities, strict=True):
            row[:, axis] = np.interp(
                rng.random(count), np.r_[0, (density * widths).cumsum()], edges
            )
        logs += np.log(densities)[:, np.searchsorted(edges[1:-1], points[..., axis].ravel())]
    unit = quantiles(laws, points.reshape(-1, len(cells)).clip(1e-15, 1 - 1e-15))
    misfit = function(unit) - guess(torch.from_numpy(unit)).numpy()
    weighted = misfit * np.exp(math.log(len(logs)) - np.logaddexp.reduce(logs))
    return float(abs(weighted.mean()) + weighted.std() / math.sqrt(len(weighted)))


def _marginal(
    guess: Separated, site: int, columns: torch.Tensor, floor: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """The edges of cells around a site's nodes, and a distribution function at them."""
    part = guess.partitions[site]
    weights = part.rule[1]
    mass = (legendre.at_nodes(part, part) @ columns).square().sum(1).numpy() * weights
    mass += floor / (len(guess.axes) * part.size)  # the nodes crowd where the function is rough
    edges = np.r_[0, np.cumsum(np.maximum(weights, 1e-15))]
    return edges / edges[-1], np.r_[0, np.cumsum(mass)] / mass.sum()
