"""Mesh files, as meshio reads them: their cells, and the facets of their physical groups."""

import io
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

Named = dict[Any, np.ndarray]  # for each name, the vertices of its facets as columns

# For each kind of cell, its dimension and how many corners it has.
_KINDS = {
    "vertex": (0, 1),
    "line": (1, 2),
    "triangle": (2, 3),
    "quad": (2, 4),
    "tetra": (3, 4),
    "pyramid": (3, 5),
    "wedge": (3, 6),
    "hexahedron": (3, 8),
}


def _kind(block: Any) -> str:
    """Without the number of nodes that marks a higher order."""
    return block.type.rstrip("0123456789")


def named_facets(mesh: Any) -> Named:
    """Those of a scikit-fem mesh."""
    given = (mesh.boundaries or {}).items()
    return {name: mesh.facets[:, np.asarray(own, int)] for name, own in given if name is not None}


def read(path: Path) -> tuple[Any, Named]:
    """A scikit-fem mesh of first order, and the named facets."""
    import meshio
    from skfem.io.meshio import from_meshio

    if not path.is_file():
        raise FileNotFoundError(f"There is no mesh file {path}.")
    if not path.stat().st_size:
        raise ValueError(f"The mesh file {path} is empty.")
    try:
        # meshio prints its attempts at each format, and exits when the last has failed.
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            data = meshio.read(path)
        dim = max(_KINDS[_kind(block)][0] for block in data.cells) if data.cells else 0
    except (Exception, SystemExit) as error:
        cause = "it is in no format of its suffix" if isinstance(error, SystemExit) else repr(error)
        advice = " Save it from Gmsh without Mesh.SaveAll." * ("gmsh:physical" in cause)
        raise ValueError(f"{path} cannot be read as a mesh: {cause}.{advice}") from error
    if not data.cells:
        raise ValueError(f"{path} has no cells. Mesh the geometry before you save it.")
    top = [k for k, block in enumerate(data.cells) if _KINDS[_kind(block)][0] == dim]
    kind, *others = kinds = sorted({_kind(data.cells[k]) for k in top})
    if others or kind in ("vertex", "pyramid", "wedge"):
        raise ValueError(
            f"{path} has cells of the kinds {kinds}. Mesh it with one kind: segments, triangles, "
            f"quadrilaterals, tetrahedra or hexahedra."
        )
    cells = np.concatenate([data.cells[k].data for k in top])
    spans = np.ptp(data.points[np.unique(cells)], axis=0)
    if (spans[dim:] > 1e-12 * spans.max()).any():
        raise ValueError(
            f"{path} has cells of dimension {dim} that are not flat in the other "
            f"coordinates. If it should hold a body, give that a physical group too."
        )
    corners = cells[:, : _KINDS[kind][1]]
    if cells.shape != corners.shape and _curved(data.points[cells], corners.shape[1]):
        raise ValueError(f"{path} has curved cells. Mesh it with cells of first order.")
    # Gmsh lists a cell once for each group that it is in.
    once = np.sort(np.unique(np.sort(corners, 1), axis=0, return_index=True)[1])
    marks = {
        name: [np.concatenate([own[k] for k in top])[once]]
        for name, own in data.cell_data.items()
        if name.startswith("skfem:")
    }
    plain = meshio.Mesh(data.points[:, :dim], [(kind, corners[once])], cell_data=marks)
    mesh = from_meshio(plain, ignore_orientation=True)
    return mesh, named_facets(mesh) | _groups(data, dim - 1)


def _curved(nodes: np.ndarray, count: int) -> bool:
    """Whether the other nodes ``(E, m, 3)`` of some cell are not the same mixture of its corners
    as they are in all the rest."""
    nodes = nodes - nodes[:, :1]
    corners, others = (
        own.swapaxes(1, 2).reshape(-1, own.shape[1]) for own in np.split(nodes, [count], 1)
    )
    return bool(
        abs(corners @ np.linalg.lstsq(corners, others)[0] - others).max() > 1e-8 * abs(nodes).max()
    )


def _groups(data: Any, dim: int) -> Named:
    """The groups of that dimension, by name, or by number where they have none."""
    names = {own[0]: name for name, own in data.field_data.items() if tuple(own[1:]) == (dim,)}
    found: dict[Any, list[np.ndarray]] = {}
    for k, block in enumerate(data.cells):
        if _KINDS[_kind(block)][0] != dim:
            continue
        corners = block.data[:, : _KINDS[_kind(block)][1]]
        for name, members in data.cell_sets.items():
            if not name.startswith("gmsh:") and members[k] is not None and len(members[k]):
                found.setdefault(name, []).append(corners[members[k]])
        tags = data.cell_data["gmsh:physical"][k] if "gmsh:physical" in data.cell_data else ()
        for tag in set(map(int, tags)) - {0}:
            found.setdefault(names.get(tag, tag), []).append(corners[np.equal(tags, tag)])
    return {name: np.concatenate(own).T for name, own in found.items()}
