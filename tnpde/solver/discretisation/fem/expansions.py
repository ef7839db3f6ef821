"""A random field at quadrature nodes, as a short sum of modes with random coefficients.

The coefficients are the field's own values at a few of the nodes (empirical interpolation). So the
field may be any function of space, with jumps that follow no axis.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import scipy.linalg
import torch

from tnpde.core.fields.cross import Request
from tnpde.core.functions.on_mesh import vector
from tnpde.core.functions.separated import ZERO, Separated, add, multiply
from tnpde.core.limits import MAX_BYTES, AccuracyError
from tnpde.core.spaces.laws import quantiles
from tnpde.core.tensors.rounding import left_singular, rank_within
from tnpde.solver.discretisation.fem.discrete import Discrete, Integral


def draw(discrete: Discrete, count: int, rng: np.random.Generator) -> np.ndarray:
    """Random values ``(count, p)`` of the parameters, in the unit box."""
    box = discrete.equation.box
    return quantiles(box.laws_of(box.random), rng.random((count, len(box.random))))


class Expansion:
    """``field(nodes, y) ≈ modes @ field(nodes[rows], y)``, to the relative error of the request."""

    def __init__(self, discrete: Discrete, integral: Integral, request: Request) -> None:
        self.discrete, self.integral, self.request = discrete, integral, request
        roots = np.sqrt(discrete.space.region(integral.region).weights)[:, None]
        rng, step = np.random.default_rng(request.seed), max(1, 2**21 // len(roots))
        random = max(integral.field.axes, default=0) >= len(discrete.equation.box.space)
        basis, sizes = roots[:, :0], np.empty(0)
        while True:
            y = draw(discrete, 16 + len(sizes) // 2 if random else 1, rng)
            parts = (discrete.sample(integral, y[k : k + step]) for k in range(0, len(y), step))
            fresh = roots * np.concatenate(list(parts), 1)
            missed = np.linalg.norm(fresh - basis @ (basis.T @ fresh))
            if len(sizes) and missed <= request.tol * np.linalg.norm(fresh):
                break
            if 16 * len(roots) * (len(sizes) + len(y)) > MAX_BYTES or request.deadline.passed:
                raise AccuracyError(
                    f"{integral.field.name} needs more than {len(sizes)} modes in space, as does "
                    f"a jump that moves with the parameters. Smooth it or loosen tol."
                )
            vectors, values = left_singular(torch.from_numpy(np.c_[basis * sizes, fresh]))
            count = rank_within(values**2, (max(request.tol / 10, 1e-15) * values.norm()) ** 2)
            basis, sizes = vectors[:, :count].numpy(), values[:count].numpy()
        self.rows = scipy.linalg.qr(basis.T, mode="r", pivoting=True)[1][: len(sizes)]
        self.modes = np.linalg.solve((basis / roots)[self.rows].T, (basis / roots).T).T

    def at(self, y: np.ndarray) -> np.ndarray:
        """The coefficients ``(K, len(y))``."""
        return self.discrete.sample(self.integral, y, self.rows)

    @cached_property
    def coefficients(self) -> list[Separated]:
        nodes = self.discrete.space.region(self.integral.region).nodes[self.rows]
        fields = (self.integral.field.held(dict(enumerate(node.tolist()))) for node in nodes)
        return [field.separated(self.request) for field in fields]


def combined(columns: Iterable[np.ndarray], expansions: Sequence[Expansion]) -> Separated:
    """``Σ_k columns[k] · coefficient_k(y)`` over the expansions, with the vector as axis 0."""
    coefficients = (own for expansion in expansions for own in expansion.coefficients)
    vectors = (vector(torch.from_numpy(np.ascontiguousarray(column))) for column in columns)
    terms = [multiply(pair) for pair in zip(vectors, coefficients, strict=True)]
    return add(terms or [ZERO]).single


class AffineProblem:
    """A discrete problem whose matrix, load and Dirichlet data are such sums.

    ``loads`` and ``lifts`` have a column for each coefficient. A lift is the extension of a mode
    of the data that the mean operator annihilates, so that little is left to solve for.
    """

    def __init__(self, discrete: Discrete, request: Request) -> None:
        self.discrete = discrete
        self.forms, self.sources, self.data = (
            [Expansion(discrete, integral, request) for integral in own]
            for own in (discrete.forms, discrete.loads, discrete.values)
        )
        self.mean = discrete.operator(draw(discrete, 32, np.random.default_rng(request.seed)))
        self.inverse = discrete.inverse(self.mean)
        self.loads, traces = self._vectors(self.sources), discrete.traces(self._vectors(self.data))
        self.lifts = self.inverse(0 * traces, traces) if self.data else traces

    def _vectors(self, expansions: Sequence[Expansion]) -> np.ndarray:
        parts = [self.discrete.vectors(own.integral, own.modes) for own in expansions]
        return np.concatenate([np.empty((self.discrete.space.size, 0)), *parts], 1)

    def applied(self, columns: np.ndarray) -> np.ndarray:
        """Each of the K matrices times the columns, as ``(K, size, r)``."""
        parts = (self.discrete.applied(own.integral, own.modes, columns) for own in self.forms)
        return np.concatenate(list(parts))


def coefficients_at(expansions: Sequence[Expansion], y: np.ndarray) -> np.ndarray:
    return np.concatenate([np.empty((0, len(y))), *(own.at(y) for own in expansions)])
