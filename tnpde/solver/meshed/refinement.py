"""Refining a mesh until two finite element spaces on it agree."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tnpde.core.functions.fields import Field
from tnpde.core.limits import MAX_UNKNOWNS, Deadline
from tnpde.core.spaces.mesh import Mesh
from tnpde.solver.galerkin.adaptive import RESONANCE, SAFETY, Report
from tnpde.solver.meshed.spaces import FiniteElements

_FIRST_CELLS = 200  # so that the first quadrature is a fair sample of the fields
_SMALLEST = 1e-9  # the width of a cell that is split no more


class Pair:
    """A space on a mesh, and a richer one."""

    def __init__(self, mesh: Mesh, tol: float) -> None:
        degree = 6 if mesh.dim == 1 else 2 if tol >= 1e-3 else 3
        self.mesh, self.coarse = mesh, FiniteElements(mesh, degree)
        self.fine = FiniteElements(mesh, degree + 1 + (mesh.dim == 1))

    @property
    def too_large(self) -> bool:
        return self.fine.size > MAX_UNKNOWNS // (5 if self.mesh.dim == 3 else 1)

    @cached_property
    def _cells(self) -> np.ndarray:
        count = len(self.fine.region().nodes)
        return np.arange(count) // (count // len(self.mesh.cells))

    @cached_property
    def jets(self) -> dict[int | None, Any]:
        """The coarse space's, at the fine one's nodes."""
        return self.coarse.at(
            self._cells, self.mesh.cells.local(self.fine.region().nodes, self._cells)
        )

    def compare(self, coarse: np.ndarray, fine: np.ndarray) -> tuple[float, list[np.ndarray]]:
        """The relative L2 distance of solutions in the two spaces; and each cell's share in its
        square, and in that of the gradients' distance."""
        inside, cells, jets = self.fine.region(), self._cells, self.jets
        values, *slopes = (
            np.bincount(
                cells, inside.weights * np.square(own @ coarse - inside.jets[key] @ fine).sum(1)
            )
            for key, own in jets.items()
        )
        return math.sqrt(values.sum() / (inside.squares(fine) or 1.0)), [values, np.sum(slopes, 0)]


class Refined(NamedTuple):
    """The last spaces, the richer one's solutions, their estimated error, and what stopped
    refinement short, if anything."""

    pair: Pair
    columns: np.ndarray
    error: float
    obstacle: str | None


def first_mesh(mesh: Mesh, fields: Iterable[Field]) -> Mesh:
    """Refined until its quadrature sees the narrow features that expressions show. Two spaces
    that both miss a peak would agree on a solution without it."""
    while len(mesh.cells) < _FIRST_CELLS // (20 if mesh.dim == 1 else 1):
        mesh = mesh.refined()
    for field in fields:
        spatial = [k for k, axis in enumerate(field.axes) if axis < mesh.dim]
        for hint in field.hints() if len(spatial) == mesh.dim else ():
            for _ in range(25):
                (cell,), _ = mesh.cells.locate(hint[None, spatial])
                near = np.tile(hint, (mesh.dim + 2, 1))
                near[1:, spatial] = (hint[spatial] + mesh.cells.corners[cell]) / 2
                values = field.sample(near, check=False) if cell >= 0 else np.zeros(1)
                if not np.ptp(values) > abs(values).max() / 2 or _widths(mesh)[cell] < 1e-4:
                    break
                mesh = mesh.refined(np.array([cell]))
    return mesh


def _widths(mesh: Mesh) -> np.ndarray:
    return mesh.cells.volumes ** (1 / mesh.dim)


def _marked(shares: np.ndarray, part: float) -> np.ndarray:
    """Dörfler's rule: the fewest cells that hold that part of the total."""
    order = np.argsort(-shares)
    return order[: 1 + np.searchsorted(np.cumsum(shares[order]), part * shares.sum())]


def refine(
    mesh: Mesh,
    solve: Callable[[Pair], tuple[np.ndarray, np.ndarray]],
    tol: float,
    deadline: Deadline,
    report: Report,
) -> Refined:
    """``solve`` gives the same solutions, as columns, in the coarse and in the fine space."""
    pair, errors = Pair(mesh, tol), [math.inf] * 12
    limit = f"the mesh reached the limit of {MAX_UNKNOWNS:,} unknowns, or a fifth in 3D. Loosen tol"
    if pair.too_large:
        raise ValueError(f"{mesh} is too fine to start from: {limit.split('.')[0]}. Coarsen it.")
    while True:
        coarse, fine = solve(pair)
        gap, shares = pair.compare(coarse, fine)
        errors.append(SAFETY * gap + 1e-14 if math.isfinite(gap) else math.inf)
        report(errors[-1])
        if errors[-1] <= tol:
            return Refined(pair, fine, errors[-1], None)
        if deadline.passed:
            return Refined(pair, fine, errors[-1], deadline.complaint)
        if min(errors[-12:]) > 0.7 * min(errors[:-12]) or not math.isfinite(gap):
            cause = (
                "refinement stopped reducing the error, at a singularity or a resonance. Loosen tol"
            )
            return Refined(pair, fine, errors[-1], cause)
        # The values show where the error is, and the gradients what pollutes it from afar.
        part, wide = 0.8 if errors[-1] > 3 * tol else 0.6, _widths(pair.mesh) > _SMALLEST
        marked = np.union1d(*(_marked(own * wide, part) for own in shares))
        if (finer := Pair(pair.mesh.refined(marked), tol)).too_large:
            return Refined(pair, fine, errors[-1], RESONANCE if errors[-1] > 1 else limit)
        pair = finer
