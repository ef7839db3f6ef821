"""A weak form on one or two axes as a sparse matrix, in the hats and bubbles of hp spaces.

Functions and loads come and go as arrays of Legendre coefficients. With one axis there is a second
that has only the constant.

The rows of an assembled matrix sum to zero only to the rounding error of their largest entries,
which acts as a false reaction. So its factors only precondition: the residuals come from the
operator in quadrature form, ``Bᵀ (a (B u))``, which is backward stable.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, gmres, splu

from tnpde.core.context import check_time
from tnpde.core.estimate import EPSILON
from tnpde.core.functions.separated import Separated
from tnpde.core.spaces import legendre
from tnpde.core.spaces.basis import Constraints
from tnpde.core.spaces.box import Face
from tnpde.core.spaces.legendre import Sparse
from tnpde.core.spaces.partition import CONSTANT, Partition, integrating
from tnpde.solver.problems.weak_form import Factor, WeakForm, WeakTerm

_NEGLIGIBLE = 1e-14  # an entry against the largest of its row and column: a zero that was rounded
_REFINEMENTS = 4


class Line:
    """The hats and bubbles of one axis: the Legendre coefficients of their values and slopes, and
    which of them are ``free``."""

    def __init__(self, partition: Partition, constraints: Constraints) -> None:
        self.partition = partition
        if partition is CONSTANT:
            self.jets, self.free = [scipy.sparse.csr_array(np.ones((1, 1)))], np.ones(1, bool)
            return
        self.jets = [legendre.sparse_continuous(partition, order) for order in (0, 1)]
        index, last = np.arange(self.jets[0].shape[1]), len(partition.degrees)
        self.free = ~np.isin(index, [face.side * last for face in constraints.fixed])
        if constraints.periodic:
            twins = np.where(index == last, 0, index - (index > last))
            merged = scipy.sparse.csr_array((np.ones(len(index)), (index, twins)))
            self.jets, self.free = [jet @ merged for jet in self.jets], self.free[1:]

    def end(self, side: int) -> Sparse:
        """The row of the functions' values at an end, with exact zeros."""
        row = legendre.sparse_values(self.partition, np.array([float(side)])) @ self.jets[0]
        return scipy.sparse.csr_array(row.toarray().round())

    @cached_property
    def mass(self) -> Sparse:
        return self.jets[0].T @ self.jets[0]


class _Sampled(NamedTuple):
    """One axis of a term at its quadrature nodes: the test and the trial functions, the weighted
    factors ``(Q, rank)`` of the coefficient, and the weights."""

    test: Sparse
    trial: Sparse
    values: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, line: Line, factor: Factor, part: Partition, core: np.ndarray) -> "_Sampled":
        if factor.side is not None:
            end = line.end(factor.side)
            values = legendre.sparse_values(part, np.array([1.0 * factor.side])) @ core
            return cls(end, end, values, np.ones(1))
        rule = integrating(line.partition, line.partition, part)
        basis = legendre.sparse_at_nodes(line.partition, rule)
        values = rule.rule[1][:, None] * (legendre.sparse_at_nodes(part, rule) @ core)
        return cls(
            basis @ line.jets[factor.test], basis @ line.jets[factor.trial], values, rule.rule[1]
        )

    def entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows and columns at which the matrices of the factors are not all zero, and the
        entries ``(nonzeros, rank)`` there."""

        def matrix(values: np.ndarray) -> Sparse:
            return self.test.T @ (self.trial * values[:, None])

        # A mixture of the factors has the pattern of them all.
        mixture = self.values @ np.cos(1.0 + np.arange(self.values.shape[1]))
        found, sizes = matrix(mixture).tocoo(), np.linalg.norm(self.values, axis=1)
        tests, trials = (np.sqrt((side * side).T @ sizes) for side in (self.test, self.trial))
        kept = abs(found.data) > _NEGLIGIBLE * tests[found.row] * trials[found.col]
        rows, columns = found.row[kept], found.col[kept]
        if self.values.shape[1] == 1:
            return rows, columns, found.data[kept, None] / math.cos(1.0)
        products = self.test.T.tocsr()[rows] * self.trial.T.tocsr()[columns]
        return rows, columns, products @ self.values


def _between(left: Sparse, block: np.ndarray, right: Sparse) -> np.ndarray:
    return left @ (right @ block.T).T


class BandedSystem:
    """The Galerkin equations of a form on these partitions.

    A null space of constants gets the eigenvalue ``anchor``.
    """

    def __init__(
        self, form: WeakForm, partitions: Sequence[Partition], anchor: float = 0.0
    ) -> None:
        self.form, self.partitions, self.anchor = form, tuple(partitions), anchor
        self.lines = [Line(p, form.boundary.constraints([k])) for k, p in enumerate(partitions)]
        self.lines += [Line(CONSTANT, Constraints())] * (2 - len(partitions))
        self.free = np.outer(*(line.free for line in self.lines))
        self._terms = [self._sampled(term) for term in form.terms]

    def _sampled(self, term: WeakTerm) -> tuple[_Sampled, _Sampled]:
        coefficient = (term.coefficient or Separated.constant()).over((0, 1))
        first, second = (core.numpy() for core in coefficient.train.plain()[0])
        cores = term.weight * math.exp(coefficient.train.plain()[1]) * first[0], second[:, :, 0].T
        factors = {0: Factor(0), 1: Factor(1)} | {factor.axis: factor for factor in term.factors}
        x, y = map(_Sampled.of, self.lines, factors.values(), coefficient.partitions, cores)
        return x, y

    @cached_property
    def _entries(self) -> list[tuple[Any, Any]]:
        return [(x.entries(), y.entries()) for x, y in self._terms]

    @property
    def nonzeros(self) -> int:
        """Those of the fullest term's matrix, which are known before it is assembled."""
        return max(len(x[0]) * len(y[0]) for x, y in self._entries)

    @cached_property
    def _coefficients(self) -> list[np.ndarray]:
        return [x.values @ y.values.T for x, y in self._terms]

    @cached_property
    def _mean(self) -> np.ndarray:
        return np.outer(*(legendre.mean(a.partition).numpy() @ a.jets[0] for a in self.lines))

    @cached_property
    def matrix(self) -> Sparse:
        """On the free functions, and without the anchor."""
        numbers, count = self.free.cumsum().reshape(self.free.shape) - 1, int(self.free.sum())
        numbers, total = numbers.astype(np.int32), scipy.sparse.csc_array((count, count))
        for term in self._entries:
            check_time()
            (i, j, x), (k, m, y) = (
                [part[line.free[rows] & line.free[columns]] for part in (rows, columns, values)]
                for line, (rows, columns, values) in zip(self.lines, term, strict=True)
            )
            index = numbers[np.ix_(i, k)].ravel(), numbers[np.ix_(j, m)].ravel()
            total = total + scipy.sparse.csc_array(((x @ y.T).ravel(), index), total.shape)
        return total

    @cached_property
    def span(self) -> Sparse:
        """The Legendre coefficients of the free functions."""
        return scipy.sparse.kron(*(line.jets[0][:, line.free] for line in self.lines), "csr")

    def factorised(self, matrix: Sparse, pivoting: bool = True) -> tuple[Any, np.ndarray]:
        """SuperLU's factors of a matrix on the free functions, and the scales of its unknowns."""
        sizes = [
            np.outer(
                *((abs(s.test) * abs(s.trial)).T @ np.linalg.norm(s.values, axis=1) for s in t)
            )
            for t in self._terms
        ]
        # The hat of a periodic axis of one element is the constant, which only the anchor holds.
        scales = (np.sum(sizes, 0) + self.anchor * self._mean**2)[self.free] ** -0.5
        matrix = matrix.tocsc(copy=True)
        matrix.data *= scales[matrix.indices] * np.repeat(scales, np.diff(matrix.indptr))
        if self.anchor:
            mean = self._mean[self.free] * scales * math.sqrt(self.anchor)
            matrix = scipy.sparse.block_array([[matrix, mean[:, None]], [mean[None], [[-1.0]]]])
        while True:
            check_time()
            try:
                options = {"SymmetricMode": True}
                return splu(
                    matrix.tocsc(), "MMD_AT_PLUS_A", 1e-3 * pivoting, options=options
                ), scales
            except RuntimeError:  # a pivot was rounded to zero. Whether that matters is measured
                if not np.isfinite(matrix.data).all():
                    raise ValueError("The coefficients overflow float64. Rescale them.") from None
                matrix = matrix + 4 * EPSILON * scipy.sparse.eye_array(matrix.shape[0])

    @cached_property
    def _factors(self) -> tuple[Any, np.ndarray]:
        return self.factorised(self.matrix)

    def _preconditioned(self, load: np.ndarray, transposed: bool) -> np.ndarray:
        check_time()
        (lu, scales), result = self._factors, np.zeros(self.free.shape)
        right = np.r_[scales * load[self.free], [0.0] * bool(self.anchor)]
        result[self.free] = scales * lu.solve(right, "NT"[transposed])[: len(scales)]
        return result

    def applied(self, weights: np.ndarray, transposed: bool = False) -> np.ndarray:
        """The operator times the weights of all the hats and bubbles."""
        total = self.anchor * (self._mean * weights).sum() * self._mean
        for (x, y), values in zip(self._terms, self._coefficients, strict=True):
            tests, trials = [(x.test, y.test), (x.trial, y.trial)][:: -1 if transposed else 1]
            at_nodes = values * _between(trials[0], weights, trials[1])
            total += _between(tests[0].T, at_nodes, tests[1].T)
        return total

    def magnitude(self, weights: np.ndarray) -> float:
        """The energy of a function, if none of the terms cancelled."""
        products = (
            values * _between(x.test, weights, y.test) * _between(x.trial, weights, y.trial)
            for (x, y), values in zip(self._terms, self._coefficients, strict=True)
        )
        return float(sum(abs(product).sum() for product in products))

    def contrast(self, weights: np.ndarray) -> float:
        """The root mean square of the diffusion, over its mean where a function has its slopes."""
        uniform = actual = 1e-300
        for term, (x, y), values in zip(
            self.form.terms, self._terms, self._coefficients, strict=True
        ):
            if term.coefficient is not None and term.factors[0][1:3] == (1, 1):
                squares = _between(x.trial, weights, y.trial) ** 2
                size = abs(term.weight) * math.exp(term.coefficient.log_norm)
                uniform += size * (x.weights @ squares @ y.weights)
                actual += abs(values * squares).sum()
        return float(uniform / actual)

    def coefficients(self, weights: np.ndarray) -> np.ndarray:
        """The Legendre coefficients of the function with these weights."""
        return _between(self.lines[0].jets[0], weights, self.lines[1].jets[0])

    def solve(
        self, load: np.ndarray, tol: float, transposed: bool = False, lift: np.ndarray | None = None
    ) -> tuple[np.ndarray, float]:
        """The weights of the solution, and the relative L2 error that rounding has left in it."""
        load = _between(self.lines[0].jets[0].T, load, self.lines[1].jets[0].T)
        shape, error = load.shape, math.inf

        def correction(weights: np.ndarray) -> np.ndarray:
            return self._preconditioned(load - self.applied(weights, transposed), transposed)

        def preconditioned(flat: np.ndarray) -> np.ndarray:
            image = self.applied(flat.reshape(shape), transposed)
            return self._preconditioned(image, transposed).ravel()

        weights = (
            self._preconditioned(load, transposed) if lift is None else lift + correction(lift)
        )
        operator = LinearOperator((load.size,) * 2, preconditioned, dtype=float)
        for step in range(_REFINEMENTS):
            change = correction(weights)
            # Where the factors are wrong in a mode, a plain correction may understate the error.
            if step or self.form.contrast * EPSILON > tol:
                change = gmres(operator, change.ravel(), rtol=1e-8, restart=40, maxiter=1)[0]
            weights = weights + change.reshape(shape)
            sizes = [np.linalg.norm(self.coefficients(w.reshape(shape))) for w in (change, weights)]
            if not (error := float(sizes[0] / (sizes[1] or 1.0))) > tol:
                break
        return weights, error

    def projected(self, function: Separated) -> np.ndarray:
        partitions = [line.partition for line in self.lines]
        function = function.to("cpu").single.over((0, 1)).projected(partitions)
        (first, second), log = function.train.plain()
        return math.exp(log) * (first[0] @ second[:, :, 0]).numpy()

    def _on_face(self, function: Separated, face: Face) -> np.ndarray:
        """The load that takes the mean over a face of the product with a function."""
        partition = self.lines[face.axis].partition
        end = legendre.ends(partition)[face.side, None].numpy()
        block = self.projected(function.fixed(*face)).swapaxes(0, face.axis)
        return (end.T @ (legendre.mean(partition).numpy() @ block)).swapaxes(0, face.axis)

    def load(self, source: Separated, log_scale: float) -> np.ndarray:
        """That of the source and the fluxes, over ``exp(log_scale)``."""
        total, lengths = self.projected(source.scaled(log=-log_scale)), self.form.box.lengths
        for function, faces, _ in self.form.fluxes:
            for face in faces:
                total += self._on_face(function.scaled(log=-log_scale), face) / lengths[face.axis]
        return total

    def lift(self, log_scale: float) -> np.ndarray | None:
        """The weights of the L2 projection of the Dirichlet data, over all their faces at once."""
        if not self.form.values:
            return None
        scaled = [(f.scaled(log=-log_scale), faces) for f, faces, _ in self.form.values]
        load = np.sum([self._on_face(f, face) for f, faces in scaled for face in faces], 0)
        (x, y), fixed, mass = self.lines, np.flatnonzero(~self.free), 0
        for axis, line in enumerate(self.lines[: len(self.partitions)]):
            for face in self.form.boundary.constraints([axis]).fixed:
                end = line.end(face.side).T @ line.end(face.side)
                mass = mass + scipy.sparse.kron(*((x.mass, end) if axis else (end, y.mass)), "csr")
        lu = splu(mass[fixed][:, fixed].tocsc(), "MMD_AT_PLUS_A", 0.0)  # type: ignore[index]
        weights = np.zeros(self.free.shape)
        weights.flat[fixed] = lu.solve(_between(x.jets[0].T, load, y.jets[0].T).flat[fixed])
        return weights
