"""Elements of the unit interval, each with a polynomial degree, and their Gauss rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from itertools import pairwise

import numpy as np
from scipy.special import roots_legendre

from tnpde.core.spaces.laws import Law

SNAP = 1e-14  # breaks that are closer than this are one break, rounded in two ways


@cache
def gauss(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre nodes and weights on (0, 1)."""
    nodes = roots_legendre(count)[0]
    # The Christoffel function gives the weights to a few more digits than SciPy's own.
    values = np.polynomial.legendre.legvander(nodes, count - 1)
    return (nodes + 1) / 2, 1 / (values**2 @ (2 * np.arange(count) + 1.0))


@dataclass(frozen=True)
class Partition:
    """``breaks`` run from 0 to 1. ``corners`` are those at which a function jumps or kinks.
    Integrals are weighted by the ``law``, if there is one."""

    breaks: tuple[float, ...] = (0.0, 1.0)
    degrees: tuple[int, ...] = (0,)
    corners: tuple[float, ...] = ()
    law: Law | None = None

    @classmethod
    def at(
        cls, corners: Iterable[float], degree: int = 0, gap: float = SNAP, law: Law | None = None
    ) -> Partition:
        """Break at the given corners, leaving no element narrower than ``gap``."""
        breaks = _distinct([0.0, *corners, 1.0], gap)
        return cls(breaks, (degree,) * (len(breaks) - 1), breaks[1:-1], law)

    @cached_property
    def widths(self) -> np.ndarray:
        return np.diff(self.breaks)

    @cached_property
    def masses(self) -> np.ndarray:
        """The probability of each element."""
        if self.law is None:
            return self.widths
        return np.array([self.law.recurrence(*ends, 1).mass for ends in pairwise(self.breaks)])

    @cached_property
    def offsets(self) -> np.ndarray:
        """Where each element's coefficients start, and their total at the end."""
        return np.concatenate([[0], np.cumsum(np.add(self.degrees, 1))])

    @property
    def size(self) -> int:
        return int(self.offsets[-1])

    @cached_property
    def owners(self) -> np.ndarray:
        """The element of each coefficient, or of each node of the rule."""
        return np.repeat(np.arange(len(self.degrees)), np.add(self.degrees, 1))

    @cached_property
    def local_nodes(self) -> np.ndarray:
        if self.law is not None:
            return (self.rule[0] - np.array(self.breaks)[self.owners]) / self.widths[self.owners]
        return np.concatenate([gauss(degree + 1)[0] for degree in self.degrees])

    @cached_property
    def rule(self) -> tuple[np.ndarray, np.ndarray]:
        """Nodes and weights, ``size`` of each, exact for a product of two of its polynomials."""
        if self.law is not None:
            elements = zip(pairwise(self.breaks), self.degrees, strict=True)
            rules = [self.law.gauss(*ends, degree + 1) for ends, degree in elements]
            nodes, weights = map(np.concatenate, zip(*rules, strict=True))
            return nodes, self.masses[self.owners] * weights
        weights = np.concatenate([gauss(degree + 1)[1] for degree in self.degrees])
        starts, widths = np.array(self.breaks)[self.owners], self.widths[self.owners]
        return starts + widths * self.local_nodes, widths * weights

    def locate(self, points: np.ndarray) -> np.ndarray:
        """The element that holds each point."""
        return np.searchsorted(self.breaks[1:-1], points, side="right")

    def with_degrees(self, change: Callable[[int], int]) -> Partition:
        return replace(self, degrees=tuple(map(change, self.degrees)))


CONSTANT = Partition()


def _distinct(points: Iterable[float], gap: float) -> tuple[float, ...]:
    kept = [0.0]
    for point in sorted(points):
        if point - kept[-1] > gap and point < 1 - gap:
            kept.append(float(point))
    return (*kept, 1.0)


@lru_cache(maxsize=4096)
def _overlay(parts: tuple[Partition, ...], combine: Callable[..., np.ndarray]) -> Partition:
    breaks = _distinct((point for part in parts for point in part.breaks), SNAP)
    middles = np.convolve(breaks, [0.5, 0.5], "valid")
    degrees = combine([np.array(part.degrees)[part.locate(middles)] for part in parts], axis=0)
    corners = _distinct((point for part in parts for point in part.corners), SNAP)[1:-1]
    law = next((part.law for part in parts if part.law), None)
    return Partition(breaks, tuple(degrees.tolist()), corners, law)


def union(*parts: Partition) -> Partition:
    """The smallest partition that holds the polynomials of all the parts."""
    distinct = tuple(dict.fromkeys(parts))
    return distinct[0] if len(distinct) == 1 else _overlay(distinct, np.max)


def product(*parts: Partition) -> Partition:
    """The smallest partition that holds every product of one polynomial from each part."""
    return _overlay(parts, np.sum)


def integrating(*parts: Partition) -> Partition:
    """The smallest partition whose rule integrates every such product exactly."""
    return product(*parts).with_degrees(lambda degree: degree // 2)
