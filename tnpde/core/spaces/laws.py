"""Probability laws on the unit interval, and the polynomials that are orthogonal for them."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from numpy.polynomial.legendre import legvander
from scipy.special import roots_legendre

TAIL = 1e-30  # the probability that is cut from each unbounded end
_NODES = 32


@contextmanager
def quietly() -> Iterator[None]:
    """SciPy warns as it evaluates far tails. Its values there are checked instead."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        yield


class Recurrence(NamedTuple):
    """``b[k+1] p[k+1] = (x - a[k]) p[k] - b[k] p[k-1]`` from ``p[0] = 1``, orthonormal for a law
    restricted to an element. The element has the probability ``mass``."""

    a: np.ndarray
    b: np.ndarray
    mass: float

    def values(self, x: np.ndarray, count: int) -> np.ndarray:
        """The first polynomials, as ``(N, count)``."""
        rows = [np.zeros_like(x), np.ones_like(x)]
        for k in range(count - 1):
            rows.append(((x - self.a[k]) * rows[-1] - self.b[k] * rows[-2]) / self.b[k + 1])
        return np.stack(rows[1:], -1)


@dataclass(frozen=True)
class Law:
    """A continuous SciPy distribution whose ``span`` is mapped to the unit interval.

    Laws that differ only in location and scale have equal keys, and share their polynomials.
    """

    key: Hashable
    distribution: Any = field(compare=False)
    span: tuple[float, float]

    @property
    def unbounded(self) -> tuple[bool, bool]:
        low, high = np.isinf(self.distribution.support())
        return bool(low), bool(high)

    @property
    def remote(self) -> tuple[bool, bool]:
        """Which ends are never reached, or so rarely that one over the distance from them has a
        mean square with digits to spare, as at the zero of a lognormal law."""
        near, nearer = (abs(self.quantile([p, 1 - p]) - [0, 1]) for p in (1e-6, 1e-12))
        low, high = (nearer > near * 1e-6 ** (1 / 4.5)) | self.unbounded
        return bool(low), bool(high)

    @property
    def breaks(self) -> list[float]:
        """Where to cut a heavy tail. On the whole of one, polynomials converge so slowly that two
        degrees would agree on a poor result."""
        low, middle, high = self.quantile([0.25, 0.5, 0.75])
        steps = (high - low) * 2 * 4.0 ** np.arange(12)
        sides = ((-1, middle), (1, 1 - middle))
        heavy = ((sign, room) for sign, room in sides if room > 100 * (high - low))
        return [middle + sign * step for sign, room in heavy for step in steps if step < room / 2]

    def _outer(self, x: Any) -> Any:
        # The end must be hit exactly: beside a pole, the last digit holds much of the probability.
        return np.where(x == 1, self.span[1], self.span[0] + (self.span[1] - self.span[0]) * x)

    def density(self, x: np.ndarray) -> np.ndarray:
        with quietly():
            values = self.distribution.pdf(self._outer(x)) * (self.span[1] - self.span[0])
        return np.nan_to_num(values, posinf=0.0)

    def cdf(self, x: Any) -> np.ndarray:
        with quietly():
            return self.distribution.cdf(self._outer(x))

    def quantile(self, share: Any) -> np.ndarray:
        with quietly():
            outer = self.distribution.ppf(share)
        return np.clip((outer - self.span[0]) / (self.span[1] - self.span[0]), 0, 1)

    def mass(self, low: Any, high: Any) -> np.ndarray:
        """The probability of intervals, from the nearer tail so that small ones keep digits."""
        ends = np.array([low, high])
        with quietly():
            below, above = self.cdf(ends), self.distribution.sf(self._outer(ends))
            masses = np.where(below[1] < above[0], below[1] - below[0], above[0] - above[1])
        return np.fmax(masses, 0)

    def recurrence(self, low: float, high: float, count: int) -> Recurrence:
        """At least ``count`` polynomials on an element."""
        return _lanczos(self, low, high, 64 * -(-count // 64))

    def gauss(self, low: float, high: float, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Gauss nodes in an element, and weights that sum to one."""
        return _gauss(self, low, high, count)


@lru_cache(maxsize=4096)
def _gauss(law: Law, low: float, high: float, count: int) -> tuple[np.ndarray, np.ndarray]:
    recurrence = law.recurrence(low, high, count)
    nodes = scipy.linalg.eigvalsh_tridiagonal(recurrence.a[:count], recurrence.b[1:count])
    # The Christoffel function gives the tiny weights of a tail to full relative accuracy.
    return nodes, 1 / np.square(recurrence.values(nodes, count)).sum(1)


@cache
def _reference() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gauss nodes and weights on (0, 1), and the map from values there to values at 0 and 1."""
    nodes, weights = roots_legendre(_NODES)
    to_ends = np.linalg.solve(legvander(nodes, _NODES - 1).T, legvander([-1, 1], _NODES - 1).T)
    return (nodes + 1) / 2, weights / 2, to_ends


def _discretised(law: Law, low: float, high: float, cells: int) -> tuple[np.ndarray, np.ndarray]:
    """A composite Gauss rule for the law on an element.

    A cell whose weights miss its probability holds a jump, a kink or a pole of the density. Its
    weights are rescaled, which leaves an error of the miss times the width in the moments. It is
    halved until that is negligible.
    """
    even = low + (high - low) * (1 - np.cos(np.linspace(0, np.pi, cells + 1))) / 2
    bins = (getattr(law.distribution.dist, "_hbins", law.span[0]) - law.span[0]) / np.ptp(law.span)
    edges = np.r_[even, law.quantile(np.linspace(0, 1, 33)), 2.0 ** -np.arange(1, 24), bins, high]
    edges = np.unique(edges.clip(low, high))
    starts, ends, total = edges[:-1], edges[1:], float(law.mass(low, high))
    unit_nodes, unit_weights, to_ends = _reference()
    nodes, weights, negligible = [], [], 1e-20 * total * (high - low)
    while len(starts):
        widths, masses = ends - starts, law.mass(starts, ends)
        x = starts[:, None] + widths[:, None] * unit_nodes
        density = law.density(x)
        w = density * widths[:, None] * unit_weights
        miss = abs(w.sum(1) - masses)
        # Where the density is smooth, a small miss is the cdf's: SciPy may only approximate it.
        rough = abs(density @ to_ends - law.density(np.c_[starts, ends])).max(1)
        trusted = (rough <= 1e-9 * density.max(1)) & (miss < 1e-5)
        wrong = ~trusted & (miss > 1e-15 * total + 1e-13 * masses)
        w[wrong] += 1e-250 * unit_weights
        w[wrong] *= (masses[wrong] / w[wrong].sum(1))[:, None]
        # What hundreds of cells miss alike is noise, which halving does not remove.
        errors = wrong * miss * widths
        negligible = np.sort(errors)[:-256].max(initial=negligible)
        halve = (errors > negligible) & (widths > 1e-14)
        nodes.append(x[~halve].ravel())
        weights.append(w[~halve].ravel())
        middles = (starts + ends)[halve] / 2
        starts, ends = np.r_[starts[halve], middles], np.r_[middles, ends[halve]]
    return np.concatenate(nodes), np.concatenate(weights)


@lru_cache(maxsize=1024)
def _lanczos(law: Law, low: float, high: float, count: int) -> Recurrence:
    """The Stieltjes procedure on a discretised law. It serves any law and any element, where the
    classical formulas serve a few laws on their whole support."""
    nodes, weights = _discretised(law, low, high, count)
    if high - low == 1 and not abs(weights.sum() - 1) < 1e-8:
        raise ValueError(
            f"The pdf and the cdf of the law {law.distribution.dist.name} disagree: together they "
            f"give it the probability {weights.sum():.9f}. Give it an exact cdf, or write it as a "
            f"function of a uniform parameter."
        )
    weights = weights + 1e-250 / len(weights)  # an element may lie where the law has no mass
    centre = weights @ nodes / weights.sum()
    a, b, basis = np.zeros(count), np.zeros(count + 1), np.zeros((count + 1, len(nodes)))
    basis[0] = np.sqrt(weights / weights.sum())
    for k in range(count):
        vector = (nodes - centre) * basis[k]
        a[k] = vector @ basis[k]
        for _ in range(2):
            vector = vector - (basis[: k + 1] @ vector) @ basis[: k + 1]
        b[k + 1] = np.linalg.norm(vector)
        basis[k + 1] = vector / b[k + 1]
    return Recurrence(a + centre, b, 1.0 if high - low == 1 else float(weights.sum()))


Laws = Sequence[Law | None]  # None is the uniform law


def quantiles(laws: Laws, shares: np.ndarray) -> np.ndarray:
    """Uniform points ``(N, len(laws))``, moved so that they follow the laws."""
    return _by_column(laws, shares, Law.quantile)


def shares(laws: Laws, points: np.ndarray) -> np.ndarray:
    """The inverse of ``quantiles``."""
    return _by_column(laws, points, Law.cdf)


def _by_column(laws: Laws, points: np.ndarray, change: Any) -> np.ndarray:
    result = points.copy() if any(laws) else points
    for law in filter(None, set(laws)):
        columns = [k for k, other in enumerate(laws) if other == law]
        result[:, columns] = change(law, points[:, columns])
    return result
