"""Probability laws on the unit interval, and the polynomials that are orthogonal for them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from scipy.special import roots_legendre

TAIL = 1e-30  # the probability that is cut from each unbounded end
_NODES = 32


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
    span: tuple[float, float] = field(compare=False)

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
        return self.span[0] + (self.span[1] - self.span[0]) * x

    def density(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            values = self.distribution.pdf(self._outer(x)) * (self.span[1] - self.span[0])
        return np.nan_to_num(values, posinf=0.0)

    def cdf(self, x: Any) -> np.ndarray:
        return self.distribution.cdf(self._outer(x))

    def quantile(self, share: Any) -> np.ndarray:
        outer = self.distribution.ppf(share)
        return np.clip((outer - self.span[0]) / (self.span[1] - self.span[0]), 0, 1)

    def mass(self, low: Any, high: Any) -> np.ndarray:
        """The probability of intervals, from the nearer tail so that small ones keep digits."""
        below, above = self.cdf(high), self.distribution.sf(self._outer(low))
        upper = above - self.distribution.sf(self._outer(high))
        return np.where(below < above, below - self.cdf(low), upper)

    def recurrence(self, low: float, high: float, count: int) -> Recurrence:
        """At least ``count`` polynomials on an element."""
        return _lanczos(self, low, high, 64 * -(-count // 64))

    def gauss(self, low: float, high: float, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Gauss nodes in an element, and weights that sum to one."""
        return _gauss(self, low, high, count)


@lru_cache(maxsize=4096)
def _gauss(law: Law, low: float, high: float, count: int) -> tuple[np.ndarray, np.ndarray]:
    own = law.recurrence(low, high, count)
    nodes = scipy.linalg.eigvalsh_tridiagonal(own.a[:count], own.b[1:count])
    # The Christoffel function gives the tiny weights of a tail to full relative accuracy.
    return nodes, 1 / np.square(own.values(nodes, count)).sum(1)


@cache
def _reference() -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = roots_legendre(_NODES)
    return (nodes + 1) / 2, weights / 2


def _discretised(law: Law, low: float, high: float, cells: int) -> tuple[np.ndarray, np.ndarray]:
    """A composite Gauss rule for the law on an element. A cell whose weights miss its exact
    probability holds a kink or a pole of the density, and is halved."""
    even = low + (high - low) * (1 - np.cos(np.linspace(0, np.pi, cells + 1))) / 2
    edges = np.r_[even, law.quantile(np.linspace(0, 1, 33)), 2.0 ** -np.arange(1, 24)]
    edges = np.unique(edges.clip(low, high))
    starts, ends, total = edges[:-1], edges[1:], float(law.mass(low, high))
    nodes, weights = [], []
    while len(starts):
        x = starts[:, None] + (ends - starts)[:, None] * _reference()[0]
        w = law.density(x) * (ends - starts)[:, None] * _reference()[1]
        exact = law.mass(starts, ends)
        wrong = abs(w.sum(1) - exact) > 1e-15 * total + 1e-13 * exact
        halve = wrong & (ends - starts > 1e-14) & (wrong.sum() < 64)
        last = wrong & (ends - starts <= 1e-14)
        w[last] = exact[last, None] * _reference()[1]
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
        columns = [k for k, own in enumerate(laws) if own == law]
        result[:, columns] = change(law, points[:, columns])
    return result
