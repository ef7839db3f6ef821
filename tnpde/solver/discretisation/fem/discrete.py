"""A PDE in a space of all its spatial axes: one sparse system for each value of the parameters."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu

from tnpde.core.fields.field import Field
from tnpde.core.limits import AccuracyError
from tnpde.solver.discretisation.fem.elements import INSIDE, FiniteElements, Space
from tnpde.solver.discretisation.protocol import RESONANCE
from tnpde.solver.problems.equation import Equation
from tnpde.solver.problems.terms import FormTerm


class Integral(NamedTuple):
    """The parts that share a field and a region."""

    field: Field
    region: Any
    parts: Sequence[FormTerm]


def factorised(matrix: Any) -> Callable[[np.ndarray], np.ndarray]:
    """The inverse of a sparse matrix with a symmetric pattern."""
    try:
        options = {"SymmetricMode": True}
        return splu(matrix.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=1e-3, options=options).solve
    except RuntimeError:
        raise AccuracyError(f"The discrete equations are singular: {RESONANCE}.") from None


class Discrete:
    """``forms`` make the matrix, ``loads`` the right side, and ``values`` the Dirichlet data."""

    def __init__(self, equation: Equation, source: Field, space: Space) -> None:
        self.equation, self.space, boundary = equation, space, equation.boundary
        by_field: dict[Any, list[FormTerm]] = {}
        for part in equation.terms:
            by_field.setdefault(part.field.key, []).append(part)
        self.forms = [Integral(parts[0].field, INSIDE, parts) for parts in by_field.values()]
        transfers, self.loads, self.values = (
            [Integral(field, name, [FormTerm(field)]) for field, names in role for name in names]
            for role in (boundary.transfers, boundary.fluxes, boundary.values)
        )
        self.forms += transfers
        self.loads += [Integral(source, INSIDE, [FormTerm(source, equation.sign)])] * (
            not source.is_zero
        )
        self.fixed = np.zeros(space.size, bool)
        for name in boundary.fixed:
            self.fixed |= abs(space.region(name).jets[()]).max(0).toarray().ravel() > 1e-9
        self.free = np.flatnonzero(~self.fixed)
        unanchored = all(part.trial for form in self.forms for part in form.parts)
        self.constant_null_space = unanchored and not self.fixed.any()
        if (
            unanchored
            and equation.stationary
            and not equation.box.timed
            and isinstance(space, FiniteElements)
        ):
            self._check_pieces(space)
        self.excess = (0.0, 0.0)  # of a floating problem's source: relative, and as a constant

    def _check_pieces(self, space: FiniteElements) -> None:
        """Of several pieces of a mesh, each needs its own Dirichlet data."""
        firsts = space.dofs[:, :1].repeat(space.dofs.shape[1])
        links = np.ones(len(firsts)), (firsts, space.dofs.ravel())
        count, pieces = connected_components(scipy.sparse.csr_array(links, (space.size,) * 2))
        if count > 1 and (loose := count - len(np.unique(pieces[self.fixed]))):
            raise ValueError(
                f"The mesh has {count} separate pieces, and on {loose} of them nothing fixes u. "
                f"Give each a Dirichlet condition, or merge the vertices that they should share."
            )

    def sample(self, integral: Integral, y: np.ndarray, rows: Any = slice(None)) -> np.ndarray:
        """The field at its region's nodes, as ``(nodes, len(y))``. ``y`` holds the other axes."""
        nodes, axes = self.space.region(integral.region).nodes[rows], list(integral.field.axes)
        points = np.c_[np.repeat(nodes, len(y), 0), np.tile(y, (len(nodes), 1))]
        return integral.field.sample(points[:, axes]).reshape(len(nodes), len(y))

    def matrix(self, form: Integral, values: np.ndarray) -> Any:
        region = self.space.region(form.region)
        return sum(
            region.matrix(scale * values, trial, test) for _, scale, trial, test in form.parts
        )

    def applied(self, form: Integral, modes: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """``matrix(form, mode) @ columns`` for each column of ``modes``, without the matrices."""
        region = self.space.region(form.region)
        result = np.zeros((modes.shape[1], *columns.shape))
        for _, scale, trial, test in form.parts:
            at_nodes = (region.jets[trial] @ columns) * (scale * region.weights[:, None])
            for own, mode in zip(result, modes.T, strict=True):
                own += region.jets[test].T @ (at_nodes * mode[:, None])
        return result

    def vectors(self, load: Integral, values: np.ndarray) -> np.ndarray:
        region = self.space.region(load.region)
        return region.jets[()].T @ (values * region.weights[:, None]) * load.parts[0].scale

    def total(self, integrals: Sequence[Integral], y: np.ndarray) -> np.ndarray:
        parts = (self.vectors(own, self.sample(own, y)) for own in integrals)
        return sum(parts, np.zeros((self.space.size, len(y))))

    def operator(self, y: np.ndarray) -> Any:
        """The mean of the matrices at some values of the parameters."""
        total: Any = sum(self.matrix(form, self.sample(form, y).mean(1)) for form in self.forms)
        return total.tocsr()

    @cached_property
    def _trace_inverse(self) -> Callable[[np.ndarray], np.ndarray]:
        mass: Any = sum(self.space.region(name).matrix() for name in self.equation.boundary.fixed)
        return factorised(mass.tocsr()[self.fixed][:, self.fixed])

    def traces(self, moments: np.ndarray) -> np.ndarray:
        """The L2 projections of Dirichlet data on the boundary, from their ``vectors``."""
        result = np.zeros_like(moments)
        if moments.any():
            result[self.fixed] = self._trace_inverse(moments[self.fixed])
        return result

    @cached_property
    def integrals(self) -> np.ndarray:
        inside = self.space.region()
        return inside.jets[()].T @ inside.weights

    def inverse(
        self, matrix: Any, constant_null_space: bool | None = None
    ) -> Callable[..., np.ndarray]:
        """The map from loads, and from functions with the Dirichlet data, to solutions. Those of
        a floating problem have zero mean, and what of a load has no solution is noted."""
        if not (self.constant_null_space if constant_null_space is None else constant_null_space):
            solve = factorised(matrix[self.free][:, self.free])

            def constrained(loads: np.ndarray, traces: np.ndarray | None = None) -> np.ndarray:
                result = np.zeros_like(loads) if traces is None else traces.copy()
                result[self.free] += solve((loads - matrix @ result)[self.free])
                return result

            return constrained
        # A spring holds the first vertex. Of the solutions for the load and for a constant
        # source, one combination leaves the spring slack.
        spring = scipy.sparse.csr_array(([matrix[0, 0]], ([0], [0])), matrix.shape)
        solve = factorised(matrix + spring)
        uniform, ones = solve(np.c_[self.integrals, spring[:, [0]].toarray()]).T[:, :, None]

        def centred(loads: np.ndarray, traces: np.ndarray | None = None) -> np.ndarray:
            held = solve(loads)
            excess = held[0] / uniform[0]
            sizes = abs(loads).sum(0) / abs(self.integrals).sum() + 1e-300
            self.excess = max(self.excess, *zip(abs(excess) / sizes, excess, strict=True))
            result = held - uniform * excess
            return result - ones * (self.integrals @ result) / (self.integrals @ ones)

        return centred

    def solve(self, y: np.ndarray) -> np.ndarray:
        """The coefficients ``(size, len(y))`` of the solutions."""
        random = any(
            max(form.field.axes, default=0) >= len(self.equation.box.space) for form in self.forms
        )
        columns = []
        for some in y[:, None] if random else [y]:
            traces = self.traces(self.total(self.values, some))
            columns.append(
                self.inverse(self.operator(some[:1]))(self.total(self.loads, some), traces)
            )
        return np.concatenate(columns, 1)
