"""Weighted samples, and how well they see a tangent space."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from tnpde.solver.learning.natural.framework import Design, Tangent

_ITERATIONS = 50  # of conjugate gradients; a stable sample needs about six


class Sample:
    """Points with weights such that ``Σ w f(x)`` estimates the mean of ``f``.

    Parameters
    ----------
    points : Tensor, shape (N, d)
        In the unit box.
    weights : Tensor, shape (N,)
    design : Design
        The tangent space's basis at the points.

    Examples
    --------
    >>> tangent = tn.natural.Linear(tn.Box([(0, 1)]), degree=2).tangent()
    >>> sample = tn.natural.optimal(tangent, 500, np.random.default_rng(0))
    >>> sample.rip < 0.5
    True
    """

    def __init__(self, points: Tensor, weights: Tensor, design: Design) -> None:
        self.points, self.weights, self.design = points, weights, design
        self._extremes: tuple[float, float] | None = None

    def __len__(self) -> int:
        return len(self.points)

    @cached_property
    def christoffel(self) -> Tensor:
        """The inverse Christoffel function ``K`` at the points."""
        return self.design.christoffel()

    @cached_property
    def _spectrum(self) -> tuple[Tensor, Tensor] | None:
        gramian = self.design.dense(self.weights)
        return None if gramian is None else torch.linalg.eigh(gramian)

    @property
    def rip(self) -> float:
        """The empirical RIP constant ``‖G_n - I‖``: the largest relative error of a squared norm
        in the tangent space. For a tensor network it is Lanczos's estimate, from below."""
        if self._spectrum is not None:
            return float((self._spectrum[0] - 1).abs().max())
        if self._extremes is None:
            noise = np.random.default_rng(0).standard_normal(self.design.size)
            self.solve(self.design.normal(self.weights, self.weights.new_tensor(noise)), 8)
        assert self._extremes is not None
        return max(1 - self._extremes[0], self._extremes[1] - 1)

    def solve(self, right: Tensor, iterations: int = _ITERATIONS) -> Tensor:
        """``G_n⁻¹ right``, leaving out the directions that the sample does not see."""
        if self._spectrum is not None:
            values, vectors = self._spectrum
            seen = values > 1e-12 * values[-1]
            return vectors[:, seen] @ (right @ vectors[:, seen] / values[seen])
        solution, residual, search = 0 * right, right, right
        steps: list[float] = []
        ratios = []
        while len(steps) < iterations and residual.norm() > 3e-3 * right.norm():
            image, square = self.design.normal(self.weights, search), residual @ residual
            steps.append(float(square / (search @ image)))
            solution, residual = solution + steps[-1] * search, residual - steps[-1] * image
            ratios.append(float(residual @ residual / square))
            search = residual + ratios[-1] * search
        a, b = np.array(steps or [1.0]), np.array(ratios[:-1])
        ritz = scipy.linalg.eigvalsh_tridiagonal(1 / a + np.r_[0, b / a[:-1]], b**0.5 / a[:-1])
        self._extremes = float(ritz[0]), float(ritz[-1])
        return solution


Sampling = Callable[[Tangent, int, np.random.Generator], Sample]


def plain(tangent: Tangent, count: int, rng: np.random.Generator) -> Sample:
    """A sample from the domain's measure, with equal weights.

    Parameters
    ----------
    tangent : Tangent
    count : int
    rng : numpy.random.Generator

    Returns
    -------
    Sample

    Examples
    --------
    >>> tangent = tn.natural.Linear(tn.Box([(0, 1)]), degree=2).tangent()
    >>> sample = tn.natural.plain(tangent, 500, np.random.default_rng(0))
    >>> len(sample)
    500
    """
    points = tangent.model.draw(count, rng)
    return Sample(points, tangent.model.like.new_full((count,), 1 / count), tangent.design(points))


def optimal(tangent: Tangent, count: int, rng: np.random.Generator) -> Sample:
    """A sample from ``K / D`` times the measure, with the weights ``D / K``.

    Parameters
    ----------
    tangent : Tangent
    count : int
    rng : numpy.random.Generator

    Returns
    -------
    Sample

    Examples
    --------
    >>> tangent = tn.natural.Linear(tn.Box([(0, 1)]), degree=2).tangent()
    >>> sample = tn.natural.optimal(tangent, 500, np.random.default_rng(0))
    >>> round(float(sample.weights @ sample.christoffel), 6)
    3.0
    """
    return mixed(tangent, count, 0, rng)


def mixed(tangent: Tangent, count: int, extra: int, rng: np.random.Generator) -> Sample:
    """Optimal draws and ``extra`` plain ones, which see what lies where ``K`` is small."""
    points = tangent.draw(count, rng)
    points = torch.cat([points, tangent.model.draw(extra, rng)]) if extra else points
    sample = Sample(points, points, tangent.design(points))
    sample.weights = 1 / (count * sample.christoffel / tangent.dimension + extra)
    return sample
