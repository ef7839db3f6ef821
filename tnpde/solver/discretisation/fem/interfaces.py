"""Making a mesh show what the fields do: their peaks, and where they jump or kink.

Two spaces that both miss a feature would agree on a solution without it. And at a jump inside a
cell, a higher degree gains so little that their distance says nothing of the error.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tnpde.core.fields.field import Field
from tnpde.core.spaces.fem.cuts import Level, edges
from tnpde.core.spaces.fem.mesh import Mesh

_FIRST_CELLS = 200  # so that the first quadrature is a fair sample of the fields
_MOST_CELLS = 40_000  # that an interface alone may ask for, in two dimensions


class Fitted(NamedTuple):
    """A mesh that is cut along the interfaces, and for each cell the one that it came from. For
    each of those, ``doubts`` say whether it may hide an interface, and ``errors`` how far a jump
    strays from its cut, against the jump's radius of curvature."""

    mesh: Mesh
    parents: np.ndarray
    doubts: np.ndarray
    errors: np.ndarray


def widths(mesh: Mesh) -> np.ndarray:
    return mesh.cells.volumes ** (1 / mesh.dim)


def _lengths(mesh: Mesh) -> np.ndarray:
    """Those of each cell's edges."""
    return np.linalg.norm(np.diff(edges(mesh.cells.corners), axis=2)[:, :, 0], axis=2)


def _level(field: Field, unit: np.ndarray) -> np.ndarray:
    return np.nan_to_num(field.sample(unit[:, list(field.axes)], check=False), posinf=0, neginf=0)


def _sampled(mesh: Mesh, level: Level) -> tuple[np.ndarray, np.ndarray]:
    """A level at each cell's corners, and at the middles of its edges."""
    middles = edges(mesh.cells.corners).mean(2)
    return level(mesh.unit)[mesh.skfem.t.T], level(middles.reshape(-1, mesh.dim)).reshape(
        middles.shape[:2]
    )


class Interfaces:
    def __init__(self, fields: Iterable[Field]) -> None:
        self.fields: Sequence[Field] = list(fields)
        switches = [switch for field in self.fields for switch in field.switches()]
        jumping = {own.key for own, jumps in switches if jumps}
        distinct = {own.key: own for own, _ in switches}
        self._levels = [(partial(_level, own), key in jumping) for key, own in distinct.items()]

    def fitted(self, base: Mesh) -> Fitted:
        mesh, parents = base, np.arange(len(base.cells))
        doubts, errors = np.zeros(len(parents), bool), np.zeros(len(parents))
        for level, jumps in self._levels:
            if jumps:
                corners, middles = _sampled(mesh, level)
                bends, both = abs(middles - edges(corners).mean(2)).max(1), np.c_[corners, middles]
                near = (both.min(1) < 2 * bends) & (both.max(1) > -2 * bends)
                doubts[parents[near & (bends > np.ptp(both, axis=1) / 8)]] = True
            mesh, cut_from = mesh.cut(level)
            parents = parents[cut_from]
            if jumps:
                corners, middles = _sampled(mesh, level)
                beyond = (-np.sign(corners.sum(1))[:, None] * middles).clip(min=0)
                slopes = np.ptp(np.c_[_sampled(base, level)], axis=1) / _lengths(base).max(1)
                sagittas = beyond / slopes.clip(min=1e-300)[parents, None]
                curvatures = np.maximum(8 * sagittas / _lengths(mesh) ** 2, 1)
                np.maximum.at(errors, parents, (sagittas * curvatures).max(1))
        return Fitted(mesh, parents, doubts, errors)

    def first_mesh(self, mesh: Mesh, tol: float) -> Mesh:
        """Refined until its quadrature sees the peaks, and its cuts follow the jumps to ``tol``."""
        while len(mesh.cells) < _FIRST_CELLS // (20 if mesh.dim == 1 else 1):
            mesh = mesh.refined()
        for field in self.fields:
            mesh = _at_peaks(mesh, field)
        while self._levels and len(mesh.cells) < _MOST_CELLS // (8 if mesh.dim == 3 else 1):
            own = self.fitted(mesh)
            marked = np.flatnonzero((own.doubts | (own.errors > tol)) & (widths(mesh) > 1e-7))
            if not len(marked):
                break
            mesh = mesh.refined(marked)
        return mesh


def _at_peaks(mesh: Mesh, field: Field) -> Mesh:
    spatial = [k for k, axis in enumerate(field.axes) if axis < mesh.dim]
    for hint in field.hints() if len(spatial) == mesh.dim else ():
        for _ in range(25):
            (cell,), _ = mesh.cells.locate(hint[None, spatial])
            near = np.tile(hint, (mesh.dim + 2, 1))
            near[1:, spatial] = (hint[spatial] + mesh.cells.corners[cell]) / 2
            values = field.sample(near, check=False) if cell >= 0 else np.zeros(1)
            if not np.ptp(values) > abs(values).max() / 2 or widths(mesh)[cell] < 1e-4:
                break
            mesh = mesh.refined(np.array([cell]))
    return mesh
