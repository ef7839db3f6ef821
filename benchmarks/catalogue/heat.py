"""References on a brick as sums of products of heat flows in 1D, by Duhamel's principle.

The solution for a product source is ``∫ w(τ) exp(-cτ) Π h_i(τ, x_i) dτ``, where ``h_i`` is the heat
flow of factor ``i``. All terms are positive, so the sum is accurate pointwise in any dimension.
"""

from typing import NamedTuple

import numpy as np
import sympy as sp
from scipy.special import logsumexp, ndtr

from benchmarks.catalogue.quadrature import gauss, graded, grid_sample
from benchmarks.catalogue.trials import Reference

# Up to this time, one image in each end is exact to rounding. After it, this many modes are.
EARLY, MODES = 0.005, 30


class Step(NamedTuple):
    """The profile that is one on a part of the unit interval, by default all of it."""

    low: float = 0.0
    high: float = 1.0

    @property
    def centre(self):
        return (self.low + self.high) / 2

    @property
    def width(self):
        return self.high - self.low

    @property
    def features(self):
        return [(end, self.width / 100) for end in self]

    def expression(self, coordinates, length):
        if self.width == 1:
            return sp.S.One
        inside = sp.And(*((x > length * self.low) & (x < length * self.high) for x in coordinates))
        return sp.Piecewise((1, inside), (0, True))

    def spread(self, t, s):
        """The heat flow on the whole line."""
        return ndtr((self.high - s) / np.sqrt(2 * t)) - ndtr((self.low - s) / np.sqrt(2 * t))


class Bell(NamedTuple):
    """A Gaussian profile of height one, cut off outside the unit interval."""

    centre: float
    width: float

    @property
    def features(self):
        return [(self.centre, self.width / 2)]

    def expression(self, coordinates, length):
        centre, rate = length * self.centre, -0.5 / (length * self.width) ** 2
        return sp.exp(sp.Add(*(rate * (x - centre) ** 2 for x in coordinates)))

    def spread(self, t, s):
        """The heat flow on the whole line."""
        variance = self.width**2 + 2 * t
        shift = 2 * t * (self.centre - s) / variance
        deviation = self.width * np.sqrt(2 * t / variance)
        inside = ndtr((1 - s - shift) / deviation) - ndtr(-(s + shift) / deviation)
        bell = np.exp(-((s - self.centre) ** 2) / (2 * variance))
        return self.width / np.sqrt(variance) * bell * inside


class Release(NamedTuple):
    """A product of one profile a side, released ``ages`` ago in the positive ``amounts``."""

    profiles: list
    ages: np.ndarray
    amounts: np.ndarray


def initial(profiles, amplitude, age=0.0):
    """An initial value after the time ``age``."""
    return Release(profiles, np.array([age]), np.array([amplitude]))


def steady(brick, profiles, amplitude, reaction, least_factor=1.0):
    """A source that has always been on, by the trapezoidal rule in the logarithm of the age."""
    pairs = zip(brick.sides, profiles, strict=True)
    fastest = reaction + sum(len(side.axes) * side.rate / f.width**2 for side, f in pairs)
    # A factor may be twice its lowest mode's decay, so the centre outlives the norm. It then
    # falls doubly exponentially, which takes a short step.
    longest = (35 + brick.dim * np.log(2)) / (least_factor * brick.lowest + reaction)
    step = 0.25 if brick.dim <= 3 else 0.05
    ages = np.exp(np.arange(np.log(1e-13 / fastest), np.log(longest), step))
    return Release(profiles, ages, amplitude * step * ages)


def sustained(profiles, amplitude, duration):
    """A source that has been on for ``duration``."""
    ages, weights = gauss(duration * np.concatenate([[0], 4.0 ** np.arange(-14, 1)]))
    return Release(profiles, ages, amplitude * weights)


def heat_flow(side, profile, times, nodes, weights):
    """The values ``(len(times), len(nodes))`` on the unit interval, with the side's conditions."""
    times, result = np.maximum(times, 1e-60)[:, None], np.empty((len(times), len(nodes)))
    early, (low, high) = times[:, 0] <= EARLY, ({"D": -1, "N": 1}[end] for end in side.ends)
    images = (1, nodes), (low, -nodes), (high, 2 - nodes)
    result[early] = sum(sign * profile.spread(times[early], s) for sign, s in images)
    modes = side.modes(MODES, nodes)
    coefficients = modes @ (weights * profile.spread(1e-60, nodes))
    result[~early] = coefficients * np.exp(-times[~early] * side.wavenumbers(MODES) ** 2) @ modes
    return result


def superposed(brick, releases, reaction=0.0, offset=0.0, factor=1.0, count=2000, seed=0):
    """The reference for a constant ``offset`` plus the releases, with the diffusion times
    ``factor``."""
    logs = np.concatenate([np.log(r.amounts) - reaction * r.ages for r in releases])
    logs = np.append(logs, np.log(offset)) if offset else logs
    rules, tables = [], []
    for k, side in enumerate(brick.sides):
        profiles = [release.profiles[k] for release in releases]
        features = [(0, 1e-6), (1, 1e-6), *(mark for f in profiles for mark in f.features)]
        nodes, weights = graded(features)
        # The centres of the brick and of the releases come first, as nodes without weight.
        nodes = np.concatenate([[0.5], [f.centre for f in profiles], nodes])
        weights = np.concatenate([np.zeros(1 + len(profiles)), weights])
        flows = [
            heat_flow(side, f, factor * side.rate * release.ages, nodes, weights)
            for f, release in zip(profiles, releases, strict=True)
        ]
        rules.append((nodes, weights))
        tables.append(np.maximum(np.vstack(flows + [np.ones(len(nodes))] * bool(offset)), 1e-150))
    total = _Products(brick, logs, rules, tables)

    marks = [[k] * len(rules) for k in range(1 + len(releases))]
    peak = max(map(total.climbed, marks), key=lambda mark: total.probe(mark)[1])
    probes = {"peak": total.probe(peak), "centre": total.probe(marks[0])}
    probes |= {f"source {k}": total.probe(mark) for k, mark in enumerate(marks[1:])}
    rng = np.random.default_rng(seed)
    if brick.dim <= 3:
        indices, weights = grid_sample([weights for _, weights in rules], count, rng)
        points, values = total.at(indices)
        roots = np.sqrt(weights)
    else:
        points, values = total.at(total.sample(min(count, max(100, 20000 // brick.dim)), rng))
        roots = 1 / values
    return Reference(points, roots, values, probes, *[total.integral()] * 2)


class _Products:
    """``Σ_k exp(logs[k]) Π_i table[k, node of axis i]``, with one rule and one table a side."""

    def __init__(self, brick, logs, rules, tables):
        self.brick, self.logs, self.log_tables = brick, logs, [np.log(table) for table in tables]
        self.parts = list(zip(brick.sides, rules, tables, strict=True))

    def at(self, indices):
        """The points with these indices ``(n, d)`` of nodes, and the values there."""
        unit, logs = np.empty(indices.shape), self.logs[:, None]
        for (side, (nodes, _), _), table in zip(self.parts, self.log_tables, strict=True):
            chosen = indices[:, side.axes]
            unit[:, side.axes] = nodes[chosen]
            if len(side.axes) == 1:
                logs = logs + table[:, chosen[:, 0]]
            else:
                counts = [np.bincount(row, minlength=len(nodes)) for row in chosen]
                logs = logs + table @ np.transpose(counts)
        return self.brick.place(unit), np.exp(logsumexp(logs, axis=0))

    def probe(self, mark):
        """The point that has one node on all the axes of each side, and the value there."""
        indices = np.empty((1, self.brick.dim), int)
        for side, node in zip(self.brick.sides, mark, strict=True):
            indices[:, side.axes] = node
        points, values = self.at(indices)
        return points[0], values[0]

    def climbed(self, mark):
        """Coordinate ascent. By Hölder's inequality, the axes of a side agree at the maximum."""
        mark, sides = list(mark), range(len(mark))
        powers = [len(self.brick.sides[k].axes) * self.log_tables[k] for k in sides]
        for k in [*sides] * 2:
            rest = self.logs + sum(powers[j][:, mark[j]] for j in sides if j != k)
            logs = rest[:, None] + powers[k]
            mark[k] = np.exp(logs - logs.max()).sum(0).argmax()
        return mark

    def integral(self):
        logs = (len(side.axes) * np.log(side.length * f @ w) for side, (_, w), f in self.parts)
        return float(np.exp(logsumexp(self.logs + sum(logs))))

    def sample(self, count, rng):
        """Indices drawn with the density ``u²``, which is a mixture over pairs of terms."""
        grams = (len(side.axes) * np.log(f * w @ f.T) for side, (_, w), f in self.parts)
        logs = self.logs[:, None] + self.logs + sum(grams)
        chances = np.exp(logs - logs.max()).ravel()
        pairs = np.divmod(rng.choice(logs.size, count, p=chances / chances.sum()), len(logs))
        indices = np.empty((count, self.brick.dim), int)
        for row, first, second in zip(indices, *pairs, strict=True):
            for side, (_, w), f in self.parts:
                density = w * f[first] * f[second]
                row[list(side.axes)] = rng.choice(len(w), len(side.axes), p=density / density.sum())
        return indices
