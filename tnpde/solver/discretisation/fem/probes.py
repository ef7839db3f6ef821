"""Dense samples of a field that shows no formula, against what the quadrature saw of it."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from tnpde.core.spaces.fem.cells import mapped_rule
from tnpde.core.spaces.fem.cuts import Level
from tnpde.core.spaces.fem.mesh import Mesh
from tnpde.core.spaces.laws import quantiles
from tnpde.solver.discretisation.fem.discrete import Integral
from tnpde.solver.discretisation.fem.elements import LagrangeSpace
from tnpde.solver.discretisation.fem.layers import level

_POINTS = 2**15  # of each probe, beside one near each corner of each cell
_PLACES = 4  # the values of time and of the parameters, among which those are shared
_RIM = 0.02  # the share of a cell that lies beyond its outermost nodes
_KEPT = 256  # points to which the next probe returns
_GAP_POINTS = 4096  # at which the values of a callable are searched for gaps


@dataclass(frozen=True)
class Probe:
    """The search of one field on one mesh.

    Attributes
    ----------
    unseen : ndarray
        For each cell, the share of the field's integral that lies well outside the range of the
        values at its nodes. For a diffusion, the reciprocal counts as well.
    points, weights : ndarray
        The worst such points, with all their axes, and the measure that each stands for. The probe
        of the next mesh returns to them.
    """

    integral: Integral
    unseen: np.ndarray
    points: np.ndarray
    weights: np.ndarray

    @staticmethod
    def first(integral: Integral) -> "Probe":
        return Probe(integral, np.zeros(1), np.empty((0, integral.field.box.dim)), np.empty(0))

    def on(self, space: LagrangeSpace) -> "Probe":
        """The probe of the same field in another space."""
        field, mesh, rng = self.integral.field, space.mesh, np.random.default_rng(space.size)
        corners, owners = space.simplices(self.integral.region)
        volumes, vertices = mapped_rule(corners, 1)[1][:, 0], corners.shape[1]
        laws, count = field.box.laws[mesh.dim :], _POINTS if vertices > 1 else 1
        places = quantiles(laws, rng.random((_PLACES if laws else 1, len(laws))))
        count = max(1, count // len(places))
        places = (
            np.unique(np.r_[places, self.points[:_PLACES, mesh.dim :]], axis=0) if laws else places
        )
        nodes = space.region(self.integral.region).nodes
        rim = (0.999 * corners + 0.001 * corners.mean(1, keepdims=True)).reshape(-1, mesh.dim)
        unseen, found = np.zeros(len(mesh.cells)), []
        for place in places:
            # Strata of equal measure, so that in one dimension no gap is wider than two of them.
            shares = (np.arange(count) + rng.random(count)) / count
            drawn = np.searchsorted(np.cumsum(volumes)[:-1], shares * volumes.sum())
            mixing = rng.dirichlet(np.ones(vertices), count)
            known = (self.points[:, mesh.dim :] == place).all(1)
            cells = mesh.cells.locate(self.points[known, : mesh.dim], 1e-9)[0]
            order = np.argsort(owners)
            again = order[np.searchsorted(owners, cells, sorter=order).clip(max=len(order) - 1)]
            simplices = np.r_[drawn, np.arange(len(corners)).repeat(vertices), again]
            x = np.r_[
                (mixing[:, None] @ corners[drawn])[:, 0], rim, self.points[known, : mesh.dim], nodes
            ]
            weights = np.r_[
                np.full(count, volumes.sum() / count),
                (_RIM * volumes / vertices).repeat(vertices),
                np.minimum(self.weights[known], _RIM * volumes[again]) * (owners[again] == cells),
            ]
            points = np.c_[x, np.tile(place, (len(x), 1))]
            values = np.nan_to_num(
                field.sample(points[:, list(field.axes)], False), posinf=0, neginf=0
            )
            missed = _missed(values, simplices, weights, len(corners))
            if self.integral.is_diffusion:
                missed += _missed(1 / (abs(values) + 1e-150), simplices, weights, len(corners))
            unseen += np.bincount(owners[simplices], missed, len(unseen)) / len(places)
            found.append(np.c_[missed, weights, points[: len(weights)]][missed > 0])
        worst = np.concatenate(found)
        worst = worst[np.argsort(-worst[:, 0])[:_KEPT]]
        return Probe(self.integral, unseen, worst[:, 2:], worst[:, 1])


def _missed(
    values: np.ndarray, simplices: np.ndarray, weights: np.ndarray, count: int
) -> np.ndarray:
    """Each point's share of ``unseen``. The values at the points come before those at the nodes."""
    probed, seen = values[: len(weights)], values[len(weights) :].reshape(count, -1)
    low, high = seen.min(1)[simplices], seen.max(1)[simplices]
    excess = np.maximum(probed - high, low - probed)
    surprising = excess > 2 * (high - low) + 1e-6 * abs(probed)
    return surprising * weights * excess / (weights @ abs(probed) + 1e-300)


def jump_levels(integral: Integral, mesh: Mesh) -> list[Level]:
    """Functions that change sign where a callable jumps across a wide gap in its values."""
    field = integral.field
    laws, points = (
        field.box.laws[mesh.dim :],
        mesh.cells.draw(_GAP_POINTS, np.random.default_rng(0)),
    )
    place = quantiles(laws, np.full((1, len(laws)), 0.47))

    def beyond(height: float, unit: np.ndarray) -> np.ndarray:
        return level(field, np.c_[unit, np.tile(place, (len(unit), 1))]) - height

    values = np.sort(beyond(0.0, points))[2:-2]
    scaled = np.log(abs(values) + 1e-300) if integral.is_diffusion else values
    # Near a jump many values crowd on both sides, unlike in the tail of a peak.
    gaps, crowds = np.diff(scaled)[1:-1], scaled[3:] - scaled[:-3]
    wide = 1 + np.flatnonzero((abs(gaps) > np.ptp(scaled) / 12) & (abs(gaps) > 0.95 * abs(crowds)))
    return [partial(beyond, (values[k] + values[k + 1]) / 2) for k in wide]
