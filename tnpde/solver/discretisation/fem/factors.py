"""Sparse direct solves that measure their rounding error, and mend it where it matters.

The rows of an assembled matrix sum to zero only to the rounding error of their largest entries.
That acts as a false reaction, and at a high contrast it outweighs the weak couplings which decide
the solution. The same operator in quadrature form, ``Bᵀ (a (B u))``, is backward stable. So it
gives the residuals, and the factors of the matrix only precondition them.
"""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, gmres, splu

from tnpde.core.context import Context, check_time
from tnpde.core.estimate import EPSILON, reachable
from tnpde.core.spaces.features import Derivative
from tnpde.solver.discretisation.fem.elements import Region

_ROUNDING_SHARE = 0.01  # of the tolerance, past which solves are refined iteratively
_GROWTH = 1.0, 1.3, 2.1  # the power of the unknowns in the time of a factorisation, by dimension
_REFINEMENTS = 4
_TIMED_UNKNOWNS = 2000  # a smaller matrix says little about the cost of a large one


class SampledTerm(NamedTuple):
    """``∫ values · ∂^trial u · ∂^test v``, with one column of values or one for each ``u``."""

    region: Region
    values: Any
    trial: Derivative = ()
    test: Derivative = ()


@dataclass(frozen=True)
class QuadratureForm:
    """A bilinear form as the sum of its terms, which applies without being assembled."""

    terms: tuple[SampledTerm, ...]

    def __matmul__(self, columns: np.ndarray) -> Any:
        return sum(
            region.moments(values * (region.jets[trial] @ columns), test)
            for region, values, trial, test in self.terms
        )

    def energy(self, u: np.ndarray) -> float:
        """The form of one vector with itself."""
        parts = (
            r.weights @ (a[:, 0] * (r.jets[i] @ u) * (r.jets[j] @ u)) for r, a, i, j in self.terms
        )
        return float(sum(parts))

    def plus(self, region: Region, values: Any) -> QuadratureForm:
        """The form with one more reaction."""
        return QuadratureForm((*self.terms, SampledTerm(region, np.atleast_2d(values))))

    def transposed(self) -> QuadratureForm:
        return QuadratureForm(tuple(t._replace(trial=t.test, test=t.trial) for t in self.terms))

    def mean(self) -> QuadratureForm:
        """The form whose values are the means of these columns."""
        means = (term._replace(values=term.values.mean(1, keepdims=True)) for term in self.terms)
        return QuadratureForm(tuple(means))

    def assembled(self) -> Any:
        return sum(t.region.matrix(t.values[:, 0], t.trial, t.test) for t in self.terms)


class Factoriser:
    """The factorisations of one call, for results that must meet ``tol``.

    A factorisation cannot be interrupted. So its time is predicted from the last one's, by the
    growth of nested dissection in ``dim`` dimensions, and it is not begun if it would end late.
    """

    def __init__(self, dim: int, tol: float, context: Context) -> None:
        self.tol = reachable(tol)
        self.deadline = context.deadline
        self._growth = _GROWTH[dim - 1]
        self._last = 1e4, 0.01  # the unknowns of a matrix, and its seconds: at first a low guess

    def lu(self, matrix: Any, pivoting: bool = True) -> Any:
        """SuperLU's factors of a matrix with a symmetric pattern."""
        check_time()
        seconds = self._last[1] * (matrix.shape[0] / self._last[0]) ** self._growth
        if seconds > 0.5 + max(self.deadline.left, 0) + self.deadline.seconds / 16:
            raise self.deadline.failure
        start, options = time.monotonic(), {"SymmetricMode": True}
        while True:
            try:
                lu = splu(matrix.tocsc(), "MMD_AT_PLUS_A", 1e-3 * pivoting, options=options)
                break
            except RuntimeError:  # a pivot was rounded to zero. Whether that matters is measured
                diagonal = abs(matrix.diagonal())
                if not np.isfinite(diagonal).all():
                    raise ValueError("The coefficients overflow float64. Rescale them.") from None
                matrix = matrix + scipy.sparse.diags_array(4 * EPSILON * diagonal + 1e-300)
        if matrix.shape[0] > _TIMED_UNKNOWNS:
            self._last = matrix.shape[0], time.monotonic() - start
        return lu


class Factors:
    """The inverse of a form on the ``free`` unknowns, of which ``matrix`` is the assembly.

    ``error`` is the relative rounding error of its solves. It is measured on a known solution, the
    constant, which is the one that a false reaction harms most.
    """

    def __init__(
        self, form: QuadratureForm, matrix: Any, free: np.ndarray, factoriser: Factoriser
    ) -> None:
        self.form, self.free, self.size = form, free, matrix.shape[0]
        self._lu = factoriser.lu(matrix.tocsr()[free][:, free])
        self._aim = max(_ROUNDING_SHARE * factoriser.tol, 10 * EPSILON)
        load = self._applied(form, np.ones(len(free)))
        self.error = float(abs(self._lu.solve(load) - 1).max())
        self._refining = not self.error <= self._aim
        if self._refining:
            self.error = 0.0
            missed = float(abs(self.solve(load) - 1).max())
            self.error = max(self.error, missed) if math.isfinite(missed) else math.inf

    def _applied(self, form: QuadratureForm, vector: np.ndarray) -> np.ndarray:
        whole = np.zeros((self.size, 1), vector.dtype)
        whole[self.free, 0] = vector
        return (form @ whole)[self.free, 0]

    def solve(self, loads: np.ndarray, transposed: bool = False) -> np.ndarray:
        """The solutions for one vector of loads on the free unknowns, or for columns of them."""
        check_time()
        if not self._refining or not loads.size:
            return self._lu.solve(loads, "NT"[transposed])
        if loads.ndim > 1:
            return np.stack([self.solve(load, transposed) for load in loads.T], 1)
        form, side = self.form.transposed() if transposed else self.form, "NT"[transposed]
        solution = self._lu.solve(loads, side)

        def preconditioned(vector: np.ndarray) -> np.ndarray:
            check_time()
            return self._lu.solve(self._applied(form, vector), side)

        # The factors are wrong in a few modes, one for each island, so GMRES needs few steps.
        operator = LinearOperator((len(loads),) * 2, preconditioned, dtype=solution.dtype)
        for _ in range(_REFINEMENTS):
            residual = self._lu.solve(loads - self._applied(form, solution), side)
            change = gmres(operator, residual, rtol=1e-8, restart=40, maxiter=1)[0]
            solution = solution + change
            if (size := abs(change).max() / (abs(solution).max() or 1.0)) <= self._aim:
                return solution
        self.error = max(self.error, size)
        return solution
