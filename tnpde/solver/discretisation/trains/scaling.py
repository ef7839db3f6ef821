"""What averaging the coefficients says of an operator: how to pair and scale its rows, and the
Kronecker sum that is near it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from tnpde.core.linalg.pencil import Pencil
from tnpde.core.spaces.box import Box
from tnpde.solver.discretisation.trains.coefficients import Coefficient
from tnpde.solver.discretisation.trains.form import Term
from tnpde.solver.discretisation.trains.grids import AxisGrid, Grid, TimeGrid
from tnpde.solver.problems.residual import Place

_EVEN = 4.0  # the contrast below which a weight is left out of a pencil


class Marginals(NamedTuple):
    """The mean of a coefficient, and at the nodes of each of its axes the mean over the others."""

    mean: float
    profiles: dict[int, np.ndarray]


class Averages:
    """The marginals of the coefficients on some grids."""

    def __init__(self, grids: Sequence[Grid]) -> None:
        self.grids = grids
        self.weights = [grid.weights.cpu().numpy() for grid in grids]
        self._known: dict[tuple[Coefficient, Place], Marginals] = {}

    def measure(self, axis: int, place: Place) -> np.ndarray:
        held = dict(place.held).get(axis)
        return self.weights[axis] if held is None else self.grids[axis].measure(held).cpu().numpy()

    def __call__(self, term: Term) -> Marginals:
        if (key := (term.coefficient, term.place)) not in self._known:
            axes = sorted(pieces := term.coefficient.pieces)
            cores = [self.grids[axis].values(pieces[axis]).cpu().numpy() for axis in axes]
            means = [
                np.tensordot(self.measure(axis, term.place), core, 1)
                for axis, core in zip(axes, cores, strict=True)
            ]
            lefts = list(accumulate(means, np.matmul, initial=np.ones(1)))
            rights = list(accumulate(means[::-1], lambda a, b: b @ a, initial=np.ones(1)))[::-1]
            profiles = {a: cores[k] @ rights[k + 1] @ lefts[k] for k, a in enumerate(axes)}
            self._known[key] = Marginals(float(lefts[-1][0]), profiles)
        return self._known[key]

    def profile(self, term: Term, axis: int) -> np.ndarray:
        mean, profiles = self(term)
        return profiles.get(axis, np.full(len(self.weights[axis]), mean))


def term_size(term: Term, box: Box) -> float:
    """About what a term makes of the smoothest wave."""
    return abs(term.weight) * math.prod(math.pi / box.lengths[[*term.test, *term.law.axes]])


def row_matrix(
    terms: Sequence[Term],
    averages: Averages,
    box: Box,
    alike: Sequence[Sequence[int]],
    scales: np.ndarray,
    tied: Sequence[int] = (),
) -> tuple[np.ndarray, np.ndarray]:
    """The scaled permutation of the rows that puts the rates, or else the diffusions, on the
    diagonal, positive and of size one; and the sizes that the blocks then have. Only rows that are
    ``alike`` in their test functions swap, and ``tied`` ones keep their proportions.

    The sweeps project onto bonds that mix the components. That is stable if the operator's
    symmetric part is about positive, which depends on the order and the signs of its rows.
    """
    count, last = len(scales), averages.grids[-1]
    step = last.step if isinstance(last, TimeGrid) else 1.0
    signed, sizes = np.zeros((2, 4, count, count))  # by kind: any other, value, diffusion, rate
    for term in terms:
        law = term.law
        kind = 3 if law.rate else (1 + bool(law.axes)) * (law.axes == term.test)
        size = term_size(term, box) * scales[law.component] / (step if law.rate else 1)
        sizes[kind, term.row, law.component] += size
        signed[kind, term.row, law.component] += (
            math.copysign(size, term.weight) * averages(term).mean
        )
    kinds = (np.arange(1, 5)[:, None, None] * (sizes > 0)).max(0)
    leading = np.take_along_axis(signed, (kinds[None] - 1).clip(0), 0)[0]
    totals = np.where(kinds == 4, sizes[3], sizes.sum(0))
    shares = abs(leading) / abs(leading).max(1, keepdims=True).clip(min=1e-300)
    scores = 10.0**kinds + shares + 0.1 * np.eye(count)
    matrix, saddles = np.zeros((count, count)), []
    for members in alike:
        order = linear_sum_assignment(scores[np.ix_(members, members)], maximize=True)[1]
        for row, column in zip(members, np.array(members)[order], strict=True):
            sign = -1.0 if leading[row, column] < 0 and kinds[row, column] > 1 else 1.0
            matrix[column, row] = sign / (totals[row, column] or totals[row].max() or 1.0)
            saddles += [(row, column)] * (not kinds[row, column])
    if tied:  # scaling them as their columns are keeps a symmetry
        natural = np.sign(matrix[:, tied]) * scales[:, None]
        matrix[:, tied] = natural / (abs(natural).sum(0) / abs(matrix[:, tied]).sum(0)).max()
    for row, column in saddles:  # a row without a diagonal is made skew to its partner's
        other = int(totals[row].argmax())
        if (partner := (matrix @ leading)[other, column]) and leading[row, other]:
            matrix[column, row] = -partner / leading[row, other]
    return matrix, abs(matrix) @ sizes.sum(0)


def _gram(table: Tensor, weights: np.ndarray) -> Tensor:
    return table.T @ (table * table.new_tensor(weights)[:, None])


def pencils(
    terms: Sequence[Term], averages: Averages, rows: np.ndarray, scales: np.ndarray
) -> list[Pencil]:
    """For each site a pencil whose lowest eigenvalue is zero, except that the last holds about the
    least singular value of the operator. Their Kronecker sum has about its size on every mode."""
    grids, count = averages.grids, len(scales)
    factors = rows.sum(0)[:, None] * scales / count
    sized = [(factors[t.row, t.law.component] * t.weight, t) for t in terms if not t.averaged]
    diffusions = [(w, t) for w, t in sized if t.test and t.test == t.law.axes and not t.law.rate]
    signs = np.zeros((count, count))
    for weight, term in diffusions:
        signs[term.row, term.law.component] += weight * averages(term).mean
    signs = np.sign(np.where(signs.any(1, keepdims=True), signs, abs(rows.T)))
    potentials = [
        (weight * signs[term.row, term.law.component], term)
        for weight, term in sized
        if not (term.test or term.law.axes or term.law.rate)
    ]
    drifts = [(abs(w), t) for w, t in sized if len(t.test + t.law.axes) == 1]
    rates = [(w, t) for w, t in sized if t.law.rate]
    found, gaps = [], []
    least = sum(weight * averages(term).mean for weight, term in potentials if not term.place.held)
    for axis, grid in enumerate(grids):
        if not isinstance(grid, AxisGrid):
            found.append(Pencil(grid.weights.new_zeros(grid.free, grid.free)))
            continue
        kind = max(range(len(grid.bases)), key=lambda k: grid.bases[k].free)
        (values, slopes), measure = grid.tables[kind][:, :, : grid.free], averages.weights[axis]
        along = (abs(w * averages.profile(t, axis)) for w, t in diffusions if t.test == (axis,))
        stiffness = _gram(slopes, sum(along, 0 * measure) * measure)
        if not stiffness.any():  # a drift alone acts as the root of a diffusion
            speed = sum(w for w, t in drifts if axis in t.test + t.law.axes)
            stiffness = torch.diag(speed / 2 * _gram(slopes, measure).diagonal().sqrt())
        weight = _weight(
            [(w, t) for w, t in diffusions if t.test != (axis,)] + rates, averages, axis
        )
        potential = 0 * measure
        for size, term in potentials:
            if not term.place.held and axis in term.coefficient.pieces:
                mean, profiles = averages(term)
                potential += (
                    size * (profiles[axis] - mean * (1 if weight is None else weight)) * measure
                )
            elif axis in dict(term.place.held):
                potential += max(size * averages(term).mean, 0) * averages.measure(axis, term.place)
        mass = None if weight is None else _gram(values, weight * measure)
        pencil = Pencil(stiffness + _gram(values, potential), mass, rough=True)
        lowest, *others = sorted(pencil.values.tolist())
        unit = torch.diag(values.new_ones(grid.free)) if mass is None else mass
        pencil.stiffness, pencil.values = pencil.stiffness - lowest * unit, pencil.values - lowest
        found.append(pencil)
        least += lowest
        gaps += [others[0] - lowest] * bool(others and stiffness.any())
    if isinstance(grids[-1], TimeGrid):
        least = max(least, 0.0) + 2
    else:
        least = max(least, min(gaps, default=1.0) / 2, 1e-8)
    return [*found, Pencil(torch.diag(grids[0].weights.new_full((count,), least)))]


def _weight(
    terms: Sequence[tuple[float, Term]], averages: Averages, axis: int
) -> np.ndarray | None:
    """The weight of mean one that some terms have along an axis, unless it is about constant."""
    if not any(axis in term.coefficient.pieces for _, term in terms):
        return None
    measure = averages.weights[axis]
    total = sum((abs(w * averages.profile(term, axis)) for w, term in terms), 0 * measure)
    inside = total[measure > 0]
    if not inside.max() > _EVEN * inside.min():
        return None
    return total / (total @ measure) + 1e-10
