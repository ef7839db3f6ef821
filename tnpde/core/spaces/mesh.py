"""``Mesh``: a general domain in one to three dimensions, from scikit-fem or a mesh file."""

from __future__ import annotations

import io
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tnpde.core.limits import MAX_CELLS
from tnpde.core.spaces.box import Box
from tnpde.core.spaces.cells import Cells

_SOLIDS = {"tetra": 3, "hexahedron": 3, "wedge": 3, "pyramid": 3, "triangle": 2, "quad": 2}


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
        mesh = _read(Path(mesh)) if isinstance(mesh, str | os.PathLike) else mesh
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
            name: self._within(used, mesh.facets[:, np.asarray(facets, int)], mesh.p.shape[1])
            for name, facets in (mesh.boundaries or {}).items()
            if name is not None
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

    def sample(self, count: int, seed: int = 0) -> Tensor:
        """Uniformly distributed points ``(count, d)``."""
        unit = self.cells.draw(count, np.random.default_rng(seed))
        return torch.from_numpy(self.box.low + self.box.lengths * unit)

    def __repr__(self) -> str:
        names = f", boundaries {sorted(self.boundaries)}" * bool(self.boundaries)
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


def _read(path: Path) -> Any:
    import meshio
    from skfem.io.meshio import from_meshio

    if not path.is_file():
        raise FileNotFoundError(f"There is no mesh file {path}.")
    try:
        # meshio prints its attempts at each format, and exits when the last has failed.
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            data = meshio.read(path)
        kinds = {kind for kind in data.cells_dict if kind in _SOLIDS}
        top = sorted(k for k in kinds if _SOLIDS[k] == max(map(_SOLIDS.__getitem__, kinds)))
        mesh = from_meshio(data, ignore_orientation=True)
    except (Exception, SystemExit) as error:
        cause = "it is in no format of its suffix" if isinstance(error, SystemExit) else repr(error)
        raise ValueError(f"{path} cannot be read as a mesh: {cause}.") from error
    if len(top) > 1:
        raise ValueError(f"{path} mixes cells of the kinds {top}. Mesh it with one kind.")
    if np.ptp(data.points[:, mesh.dim() :], axis=0).any():
        raise ValueError(
            f"{path} has cells of dimension {mesh.dim()} that are not flat in the other "
            f"coordinates. If it should hold a body, give that a physical group too."
        )
    return mesh


def _simplices(mesh: Any) -> Any:
    import skfem

    if type(mesh) in (skfem.MeshLine1, skfem.MeshTri1, skfem.MeshTet1):
        return mesh
    if type(mesh) is skfem.MeshQuad1:
        return skfem.MeshQuad1(mesh.p, mesh.t).to_meshtri()
    if type(mesh) is skfem.MeshHex1:
        split = mesh.to_meshtet()
        if len(split.boundary_facets()) == 2 * len(mesh.boundary_facets()):
            return split
        raise ValueError("These hexahedra do not split into matching tetrahedra. Mesh with those.")
    raise ValueError(
        f"A Mesh takes straight cells of first order, but this is a {type(mesh).__name__}."
    )
