"""The reference for a solution that is given as an expression on a box."""

from itertools import product

import numpy as np
import sympy as sp

from benchmarks.catalogue.quadrature import gauss, law_rule
from benchmarks.catalogue.references import numeric, weighted_points
from benchmarks.catalogue.trials import Reference


def closed_form(expr, box, periodic=(), laws=()):
    """The reference for an expression in the axes of ``box``, of which the last follow ``laws``.

    Factors of one axis may be sharp; those of several must be smooth. On a ``periodic`` axis, the
    expression depends only on ``sin(2πs + 1)``, where ``s`` is the unit coordinate.
    """
    exact, (points, weights) = numeric(expr, box), weighted_points(box)
    values, dim = exact(points), box.dim - len(laws)
    centre = np.concatenate([(box.low + box.lengths / 2)[:dim], [law.median() for law in laws]])
    peak = _climbed(exact, points[abs(values).argmax()], box, dim)
    probes = {name: (x, exact(x[None])[0]) for name, x in (("peak", peak), ("centre", centre))}
    volume = box.lengths[:dim].prod()
    rules = [law_rule(law) for law in laws]
    grids = [grid.ravel() for grid in np.meshgrid(*(x for x, _ in rules), indexing="ij")]
    chances = np.array([np.prod(row) for row in product(*(w for _, w in rules))])
    totals = volume * _mean(expr, box, dim, periodic, grids) + np.zeros(len(chances))
    integral = chances @ totals
    variance = chances @ (totals - integral) ** 2 if laws else None
    mass = max(abs(integral), volume * weights @ abs(values) / weights.sum())
    return Reference(points, np.sqrt(weights), values, probes, integral, mass, variance)


def _climbed(exact, point, box, dim):
    """Coordinate ascent of ``|u|`` over the axes of space."""
    for axis in [*range(dim)] * 2:
        line = np.tile(point, (402, 1))
        line[1:, axis] = np.linspace(box.low[axis], box.high[axis], 401)
        point = line[abs(exact(line)).argmax()]
    return point


def _terms(expr, space):
    """The expression as a sum of products: a list of lists of factors."""
    if len(expr.free_symbols & space) > 1:
        if expr.is_Add:
            return [term for arg in expr.args for term in _terms(arg, space)]
        if expr.is_Mul:
            choices = product(*(_terms(arg, space) for arg in expr.args))
            return [[factor for term in choice for factor in term] for choice in choices]
    return [[expr]]


def _mean(expr, box, dim, periodic, parameters):
    """The mean over space, at each of some values of the parameters."""
    space, total = set(box.x[:dim]), 0.0
    for term in _terms(expr, space):
        groups = []  # of factors that share axes
        for factor in term:
            symbols = factor.free_symbols & space
            linked = [group for group in groups if group[0] & symbols]
            groups = [group for group in groups if not group[0] & symbols]
            symbols = symbols.union(*(group[0] for group in linked))
            groups.append((symbols, sp.Mul(factor, *(group[1] for group in linked))))
        means = 1.0
        for symbols, factor in groups:
            axes = sorted(map(box.x.index, symbols))
            means = means * _group_mean(factor, box, axes, periodic, parameters)
        total = total + means
    return total


def _group_mean(factor, box, axes, periodic, parameters):
    symbols = [box.x[axis] for axis in axes] + list(box.x[box.dim - len(parameters) :])
    function = sp.lambdify(symbols, factor, "numpy", docstring_limit=0)
    nodes, weights = gauss(np.linspace(0, 1, 201 if len(axes) == 1 else 2))
    # Gauss-Chebyshev nodes in the sine: half of its period holds all of its values.
    angles = np.pi / 2 + np.pi * (np.arange(len(nodes)) + 0.5) / len(nodes)
    wrapped = (angles - 1) / (2 * np.pi), np.full(len(nodes), 1 / len(nodes))
    rules = [wrapped if axis in periodic else (nodes, weights) for axis in axes]
    lines = (box.low[i] + box.lengths[i] * s for i, (s, _) in zip(axes, rules, strict=True))
    values = np.asarray(function(*np.ix_(*lines, [0])[:-1], *parameters), float)
    for _, w in rules:
        values = np.tensordot(w, values, 1)
    return values
