"""``Mesh``: a general domain in one to three dimensions, from scikit-fem or a mesh file."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tnpde.core.limits import MAX_CELLS
from tnpde.core.spaces.box import Box
from tnpde.core.spaces.fem.cells import Cells
from tnpde.core.spaces.fem.cuts import Cut, Level
from tnpde.core.spaces.fem.mesh_files import named_facets, read


class Mesh:
    """The union of a mesh's cells. Solvers refine the mesh, but never move its boundary.

    Parameters
    ----------
    mesh : skfem.Mesh or path
        Straight segments, triangles, quadrilaterals, tetrahedra or hexahedra, or a file of them
        that meshio reads, such as Gmsh's.

    Attributes
    ----------
    x : tuple of sympy.Symbol
    boundaries : dict
        The facets of each named boundary: scikit-fem's names, or a file's physical groups.
    box : Box
        The bounding box.
    """

    def __init__(self, mesh: Any) -> None:
        try:
            import skfem
        except ImportError as error:
            raise ImportError("tn.Mesh needs scikit-fem: pip install 'tnpde[mesh]'.") from error
        mesh, named = read(Path(mesh)) if isinstance(mesh, str | os.PathLike) else (mesh, None)
        if not isinstance(mesh, skfem.Mesh):
            raise TypeError(f"Mesh takes a scikit-fem mesh or a file name, not {mesh!r:.60}.")
        if not 0 < mesh.t.shape[1] <= MAX_CELLS:
            raise ValueError(f"A Mesh takes 1 to {MAX_CELLS:,} cells, not {mesh.t.shape[1]:,}.")
        if not np.isfinite(mesh.p).all():
            raise ValueError("The mesh has a vertex that is NaN or infinite.")
        simplices = _simplices(mesh)
        used, t = np.unique(simplices.t, return_inverse=True)  # files hold stray points
        points = simplices.p[:, used]
        self.box = Box(zip(points.min(1), points.max(1), strict=True))
        self.x, self.dim = self.box.x, self.box.dim
        self._set(type(simplices), points, t.reshape(simplices.t.shape))
        if (flat := self.cells.volumes < 1e-14 * np.median(self.cells.volumes) + 1e-300).any():
            raise ValueError(f"Cell {flat.argmax() % mesh.t.shape[1]} of the mesh has no volume.")
        self.boundaries = {
            name: self._within(used, facets, mesh.p.shape[1])
            for name, facets in (named_facets(mesh) if named is None else named).items()
        }

    def _set(self, kind: Any, points: np.ndarray, t: np.ndarray) -> None:
        # Sorted corners orient the edges, which elements past the second degree need.
        self.skfem = kind(*map(np.ascontiguousarray, (points, np.sort(t, axis=0))))
        self.unit = (points.T - self.box.low) / self.box.lengths
        self.cells = Cells(self.unit[self.skfem.t.T])

    def _within(self, used: np.ndarray, given: np.ndarray, vertices: int) -> np.ndarray:
        """The facets whose corners all belong to one of the given facets, perhaps quadrilateral."""
        from scipy.sparse import csr_array

        def incidence(facets: np.ndarray) -> Any:
            rows = np.tile(np.arange(facets.shape[1]), len(facets))
            return csr_array(
                (np.ones(facets.size), (rows, facets.ravel())), (facets.shape[1], vertices)
            )

        common = (incidence(used[self.skfem.facets]) @ incidence(given).T).tocoo()
        return np.unique(common.row[common.data >= self.dim])

    def facets(self, name: Any) -> np.ndarray:
        """Those of a named boundary; None names the whole of it."""
        return self.skfem.boundary_facets() if name is None else self.boundaries[name]

    def refined(self, marked: np.ndarray | None = None) -> Mesh:
        """With the marked cells split, or all, and with the same names."""
        with _undisturbed():
            finer, result = self.skfem.refined(1 if marked is None else marked), copy(self)
        result._set(type(finer), finer.p, finer.t)
        # A new facet lies in an old one if its centre has no weight on the opposite corner.
        cells, local = self.cells.locate(result.unit[result.skfem.facets].mean(0), 1e-9)
        weights = np.c_[1 - local.sum(1), local]
        opposite = self.skfem.t[weights.argmin(1), cells]
        sides = self.skfem.t2f[:, cells]
        parents = sides[
            (self.skfem.facets[:, sides] != opposite).all(0).argmax(0), np.arange(len(cells))
        ]
        parents[weights.min(1) > 1e-4] = -1
        result.boundaries = {
            name: np.flatnonzero(np.isin(parents, own)) for name, own in self.boundaries.items()
        }
        return result

    def cut(self, level: Level) -> tuple[Mesh, np.ndarray]:
        """With cells split along the zeros of a function on the unit box; and their parents."""
        cut, result = Cut(self.unit, self.skfem.t.T, level), copy(self)
        cells, parents = cut(self.skfem.t.T)
        if len(cells) == len(self.cells):
            return self, parents
        new = self.box.low + self.box.lengths * cut.points[len(self.unit) :]
        result._set(type(self.skfem), np.c_[self.skfem.p, new.T], cells.T)
        vertices = np.arange(len(cut.points))
        result.boundaries = {
            name: result._within(vertices, cut(self.skfem.facets.T[own])[0].T, len(vertices))
            for name, own in self.boundaries.items()
        }
        return result, parents

    def sample(self, count: int, seed: int = 0) -> Tensor:
        """Uniformly distributed points ``(count, d)``."""
        unit = self.cells.draw(count, np.random.default_rng(seed))
        return torch.from_numpy(self.box.low + self.box.lengths * unit)

    def __repr__(self) -> str:
        names = f", boundaries {sorted(self.boundaries, key=str)}" * bool(self.boundaries)
        return f"Mesh({len(self.cells):,} cells in {self.dim} dimensions{names})"


@contextmanager
def _undisturbed() -> Iterator[None]:
    """To bisect tetrahedra, scikit-fem seeds NumPy's global generator, and logs its own copies."""
    state, log = np.random.get_state(), logging.getLogger("skfem.mesh.mesh")
    was, log.disabled = log.disabled, True
    try:
        yield
    finally:
        np.random.set_state(state)
        log.disabled = was


def _simplices(mesh: Any) -> Any:
    import skfem

    if type(mesh) in (skfem.MeshLine1, skfem.MeshTri1, skfem.MeshTet1):
        return mesh
    if type(mesh) is skfem.MeshQuad1:
        # The diagonal from the first corner lies outside if the two halves turn opposite ways.
        a, b, c = (mesh.p[:, mesh.t[k]] - mesh.p[:, mesh.t[0]] for k in (1, 2, 3))
        outside = (a[0] * b[1] - a[1] * b[0]) * (b[0] * c[1] - b[1] * c[0]) <= 0
        t = np.where(outside, np.roll(mesh.t, 1, axis=0), mesh.t)
        return skfem.MeshTri1(mesh.p, np.c_[t[:3], t[[0, 2, 3]]])
    if type(mesh) is skfem.MeshHex1:
        split = mesh.to_meshtet()
        if len(split.boundary_facets()) == 2 * len(mesh.boundary_facets()):
            return split
        raise ValueError("These hexahedra do not split into matching tetrahedra. Mesh with those.")
    raise ValueError(
        f"A Mesh takes straight cells of first order, but this is a {type(mesh).__name__}."
    )
