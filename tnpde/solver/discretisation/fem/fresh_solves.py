"""Measuring a random solution against solves at fresh parameters."""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import ndtr

from tnpde.core.functions.function import Function
from tnpde.core.functions.tables import tabulated
from tnpde.core.spaces.laws import Laws, quantiles
from tnpde.solver.discretisation.fem.discrete import Discrete

_CANDIDATES = 2048
_REACH = 7.9  # of a widened parameter, on the scale where it is standard normal


def _widened(laws: Laws, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draws of which half have one parameter widened into its tails, and their density."""
    scores = rng.standard_normal((_CANDIDATES, len(laws)))
    tailed = [k for k, law in enumerate(laws) if law and any(law.unbounded)]
    if not tailed:
        return quantiles(laws, ndtr(scores)), np.ones(_CANDIDATES)
    half = np.arange(_CANDIDATES // 2)
    scores[half, rng.choice(tailed, len(half))] = rng.uniform(-_REACH, _REACH, len(half))
    ratios = np.exp(scores[:, tailed] ** 2 / 2) * math.sqrt(2 * math.pi) / (2 * _REACH)
    return quantiles(laws, ndtr(scores)), (1 + ratios.mean(1)) / 2


def validation_points(
    discrete: Discrete,
    count: int,
    rng: np.random.Generator,
    suspicion: Callable[[np.ndarray], np.ndarray] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Parameters at which to check, and their density against their law.

    An error may sit at rare ones. So they are drawn the more often in a tail, where a small
    diffusion makes the solution large, and where a ``suspicion`` of the squared error is large.
    """
    box = discrete.equation.box
    y, density = _widened(box.laws_of(box.random), rng)
    rows = rng.integers(len(discrete.space.region().nodes), size=8)
    diffusion = (own for own in discrete.forms if any(p.test == p.trial == (0,) for p in own.parts))
    least = np.min([abs(discrete.sample(own, y, rows)) for own in diffusion], 0)
    sizes = np.square(np.median(least, 1)[:, None] / least.clip(min=1e-100)).mean(0)
    scores = [1 / density, density**0, sizes / density]
    if suspicion is not None:
        scores += [suspicion(y) * own / density + 1e-300 for own in (1, sizes)]
    chances = np.mean([own / own.sum() for own in scores], 0)
    chosen = rng.choice(len(y), count * (1 + bool(np.ptp(density))), p=chances)
    return y[chosen], (len(y) * chances * density)[chosen]


class FreshSolves:
    """The discrete solutions at parameters ``y``, which were drawn with the density ``odds``."""

    def __init__(self, discrete: Discrete, y: np.ndarray, odds: np.ndarray) -> None:
        self.y, self.odds, self.inside = y, odds, discrete.space.region()
        self.exact = self.inside.jets[()] @ discrete.solve(y)

    def error(self, values: np.ndarray) -> float:
        """A bound, by two standard errors, of the relative L2 error of values at the nodes."""
        misfits, sizes = (
            self.inside.weights @ np.square(own) / self.odds
            for own in (values - self.exact, self.exact)
        )
        bound = misfits.mean() + 2 * misfits.std() / math.sqrt(len(misfits) - 1)
        return math.sqrt(bound / sizes.mean()) if bound else 0.0

    def error_of(self, function: Function) -> float:
        return self.error(tabulated(function, self.inside.nodes, self.y))
