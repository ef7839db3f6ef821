"""Refining a mesh until two finite element spaces on it agree."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tnpde.core.context import Deadline, Report
from tnpde.core.estimate import SAFETY
from tnpde.core.fields.field import Field
from tnpde.core.limits import MAX_UNKNOWNS
from tnpde.core.spaces.features import Derivative
from tnpde.core.spaces.fem.mesh import Mesh
from tnpde.core.spaces.laws import quantiles
from tnpde.solver.discretisation.fem.elements import FiniteElements
from tnpde.solver.discretisation.fem.interfaces import Interfaces, widths
from tnpde.solver.discretisation.protocol import RESONANCE
from tnpde.solver.problems.equation import Equation

_SMALLEST = 1e-9  # the width of a cell that is split no more
_UNCUT = 8  # how much more the richer space may err, where a cell holds a jump of the diffusion


class Pair:
    """A space on a ``base`` mesh that is cut along the interfaces, and a richer one."""

    def __init__(self, base: Mesh, interfaces: Interfaces, degree: int) -> None:
        self.base, self.fitted, self.degree = base, interfaces.fitted(base), degree
        self.mesh = mesh = self.fitted.mesh
        self.coarse = FiniteElements(mesh, degree)
        self.fine = FiniteElements(mesh, degree + 1 + (mesh.dim == 1))
        self.limit = MAX_UNKNOWNS // (5 if mesh.dim == 3 else 1)

    @staticmethod
    def first(mesh: Mesh, interfaces: Interfaces, tol: float) -> "Pair":
        """Of the degree that suits ``tol``, or a lower one if the mesh is too fine for that."""
        base = interfaces.first_mesh(mesh, tol / 3)
        best = 6 if mesh.dim == 1 else 2 if tol >= (1e-3 if mesh.dim == 2 else 1e-2) else 3
        for degree in range(best, 0, -1):
            if (pair := Pair(base, interfaces, degree)).fine.size <= pair.limit:
                return pair
        raise ValueError(f"{base} is past the limit of {pair.limit:,} unknowns. Coarsen it.")

    def splits_cells(self, field: Field) -> bool:
        """Whether a field jumps inside some cell, as a callable or a moving interface may."""
        nodes, box = self.fine.region().nodes, field.box
        points = quantiles(box.laws, np.full((len(nodes), box.dim), 0.47))
        points[:, : self.mesh.dim] = nodes
        values = np.sort(
            field.sample(points[:, list(field.axes)]).reshape(len(self.mesh.cells), -1)
        )
        steps = np.diff(values).max(1)
        jumps = (steps > 0.7 * np.ptp(values, axis=1)) & (steps > 1e-2 * abs(values).max(1))
        return bool(jumps.any())

    @cached_property
    def _cells(self) -> np.ndarray:
        count = len(self.fine.region().nodes)
        return np.arange(count) // (count // len(self.mesh.cells))

    @cached_property
    def jets(self) -> dict[Derivative, Any]:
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


def _marked(shares: np.ndarray, part: float) -> np.ndarray:
    """Dörfler's rule: the fewest cells that hold that part of the total."""
    order = np.argsort(-shares)
    return order[: 1 + np.searchsorted(np.cumsum(shares[order]), part * shares.sum())]


def refine(
    equation: Equation,
    data: Sequence[Field],
    solve: Callable[[Pair], tuple[np.ndarray, np.ndarray]],
    tol: float,
    deadline: Deadline,
    report: Report,
    start: Mesh | None = None,
) -> Refined:
    """``solve`` gives the same solutions, as columns, in the coarse and in the fine space. ``data``
    are the fields that are not the PDE's own."""
    assert isinstance(equation.domain, Mesh)
    interfaces, errors = Interfaces([*data, *equation.fields]), [math.inf] * 12
    pair = Pair.first(start or equation.domain, interfaces, tol)
    diffusion = {part.field for part in equation.terms if part.test and part.field.axes}
    uncut = [own for own in diffusion if not own.switches() or max(own.axes) >= equation.domain.dim]
    while True:
        coarse, fine = solve(pair)
        gap, shares = pair.compare(coarse, fine)
        gap *= SAFETY * (_UNCUT if any(map(pair.splits_cells, uncut)) else 1)
        strayed = pair.fitted.errors * (widths(pair.base) > 1e-7)
        errors.append(gap + strayed.max() + 1e-14 if math.isfinite(gap) else math.inf)
        report(errors[-1])
        if errors[-1] <= tol:
            return Refined(pair, fine, errors[-1], None)
        if deadline.passed:
            return Refined(pair, fine, errors[-1], deadline.failure.cause)
        if min(errors[-12:]) > 0.7 * min(errors[:-12]) or not math.isfinite(gap):
            cause = "refinement stopped reducing the error, at a singularity or a resonance"
            return Refined(pair, fine, errors[-1], cause)
        # The values show where the error is, and the gradients what pollutes it from afar.
        part, wide = 0.8 if errors[-1] > 3 * tol else 0.6, widths(pair.base) > _SMALLEST
        totals = (np.bincount(pair.fitted.parents, own) * wide for own in shares)
        marked = np.concatenate(
            [*(_marked(own, part) for own in totals), np.flatnonzero(strayed > tol / 3)]
        )
        finer = Pair(pair.base.refined(np.unique(marked)), interfaces, pair.degree)
        if finer.fine.size > finer.limit:
            limit = f"the mesh reached the limit of {finer.limit:,} unknowns"
            return Refined(pair, fine, errors[-1], RESONANCE if errors[-1] > 1 else limit)
        pair = finer
