"""Quadrature rules for the references: graded Gauss-Legendre rules, and samples of their grids."""

import numpy as np
from numpy.polynomial import legendre
from scipy import special

ORDER = 12
NODES, WEIGHTS = legendre.leggauss(ORDER)


def gauss(edges):
    """The nodes and weights of the composite rule on the panels between ``edges``."""
    edges = np.asarray(edges, float)
    half = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + half * (1 + NODES)).ravel(), (half * WEIGHTS).ravel()


def graded(features=(), panels=16):
    """A rule on (0, 1) whose panels shrink geometrically towards each ``(position, width)``."""
    edges = [np.linspace(0, 1, panels + 1)]
    for position, width in features:
        steps = width * 2.5 ** np.arange(max(0, np.log(2 / (panels * width)) / np.log(2.5)))
        edges += [[position], position - steps, position + steps]
    return gauss(np.unique(np.clip(np.concatenate(edges), 0, 1)))


def cumulative(values, weights):
    """The integral from the low end to each node of a composite rule."""
    primitives = legendre.legval(NODES, legendre.legint(np.eye(ORDER), lbnd=-1)).T
    matrix = primitives @ np.linalg.inv(legendre.legvander(NODES, ORDER - 1)) / WEIGHTS
    terms = (values * weights).reshape(-1, ORDER)
    before = np.concatenate([[0], np.cumsum(terms.sum(1))[:-1]])
    return (before[:, None] + terms @ matrix.T).ravel()


def grid_sample(weights, count, rng):
    """Indices ``(n, d)`` into the tensor grid of some rules, and the weights of that sample.

    Half of the draws take every node alike, so they crowd where a rule is graded.
    """
    if len(weights) == 1 and len(weights[0]) <= count:
        return np.arange(len(weights[0]))[:, None], weights[0]
    chances = [(w / w.sum() + 1 / len(w)) / 2 for w in weights]
    indices = [rng.choice(len(p), count, p=p) for p in chances]
    ratios = [(w / p)[i] for w, p, i in zip(weights, chances, indices, strict=True)]
    return np.transpose(indices), np.prod(ratios, axis=0) / count


def triangle(corners):
    """Duffy's rule on a triangle, as points ``(n, 2)`` and weights."""
    (s, w), (a, b, c) = gauss(np.linspace(0, 1, 4)), np.asarray(corners, float)
    r, q = np.repeat(s, len(s))[:, None], np.tile(s, len(s))[:, None]
    jacobian = abs(np.linalg.det([b - a, c - a]))
    return a + r * (b - a) + r * q * (c - b), jacobian * np.outer(s * w, w).ravel()


def law_rule(law, count=16):
    """Gauss's rule for a uniform, normal, beta or gamma law."""
    if law.dist.name == "norm":
        nodes, weights = special.roots_hermitenorm(count)
    elif law.dist.name == "gamma":
        nodes, weights = special.roots_genlaguerre(count, law.args[0] - 1)
    else:
        a, b = law.args[:2] if law.dist.name == "beta" else (1, 1)
        nodes, weights = special.roots_jacobi(count, b - 1, a - 1)
    weights = weights / weights.sum()
    nodes = nodes - weights @ nodes
    return law.mean() + law.std() * nodes / np.sqrt(weights @ nodes**2), weights
