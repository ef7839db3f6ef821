"""Measuring the L2 error of an approximation from fresh samples."""

import math

import numpy as np
import torch

from tnpde.core.functions.separated import Separated
from tnpde.core.spaces import legendre
from tnpde.core.spaces.laws import Laws, quantiles, shares
from tnpde.core.spaces.search import Objective
from tnpde.core.tensors.modes import mode_vectors

_RADII = 4.0 ** -np.arange(1, 9)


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


def _marginal(guess: Separated, site: int, columns: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The edges of cells around a site's nodes, and a distribution function at them."""
    part = guess.partitions[site]
    weights = part.rule[1]
    mass = (legendre.at_nodes(part, part) @ columns).square().sum(1).numpy() * weights
    mass += 1 / (len(guess.axes) * part.size)  # the nodes crowd where the function is rough
    edges = np.r_[0, np.cumsum(np.maximum(weights, 1e-15))]
    return edges / edges[-1], np.r_[0, np.cumsum(mass)] / mass.sum()
