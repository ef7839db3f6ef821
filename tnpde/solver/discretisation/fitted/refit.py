"""Solving in features that are not the default ones.

Their own refinement cannot estimate their error: two networks may both miss the same layer. So each
problem is first solved in piecewise polynomials, with an error estimate. Those solutions say what
each site's features must span, and afterwards how far off the Galerkin solutions in them are.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from tnpde.core.adapt import Attempt, adapt
from tnpde.core.context import Context, Deadline
from tnpde.core.estimate import Estimate
from tnpde.core.fields.cross import Request
from tnpde.core.fields.field import Field, separated_source
from tnpde.core.functions.function import Function
from tnpde.core.functions.separated import relative_error
from tnpde.core.kernels.neural_train import local_faces
from tnpde.core.limits import AccuracyError
from tnpde.core.linalg import amen
from tnpde.core.spaces.basis import Basis, Constraints, stand_in
from tnpde.core.spaces.box import Groups
from tnpde.core.spaces.features import Combination, Features
from tnpde.core.tensors.norms import distance, log_norm
from tnpde.core.tensors.plans import shared
from tnpde.core.tensors.rounding import rounded
from tnpde.core.tensors.train import Train
from tnpde.solver.discretisation.fitted.families import Family, FittedSpace
from tnpde.solver.discretisation.fitted.targets import Target, ridge, site_mode_vectors
from tnpde.solver.discretisation.tensor.sweeps import equations
from tnpde.solver.discretisation.tensor.system import Layout, System
from tnpde.solver.discretisation.tensor.tensor_product import TensorProduct
from tnpde.solver.problems.equation import Equation

SHORTFALL = "the features do not reach it. Allow more of them, and higher ranks"
MAX_GROUP = 3  # axes; the quadrature of a group is a full product


def unsuitable(equation: Equation, groups: Groups) -> str | None:
    """Why a Galerkin solve cannot use these groups, if it cannot."""
    given = {face.axis for _, faces in equation.boundary.values for face in faces}
    for group in groups:
        if len(group) > MAX_GROUP:
            return f"Galerkin solves take groups of at most {MAX_GROUP} axes, not {group}."
        if len(group) > 1 and (axes := (given | equation.boundary.periodic) & set(group)):
            return (
                f"x{min(axes)} is periodic or has Dirichlet data other than zero, which a network "
                f"of several axes cannot meet exactly. Give it a group of its own."
            )
    return None


def error_against(function: Function, reference: Function, tol: float) -> float:
    """A bound of a function's error against the true solution, sharp where it is near ``tol``."""
    if tol < 3e-5 or len(function.groups) < function.box.dim or reference.separated.is_zero:
        exact = reference.separated if tol > 1e-5 else reference.compact
        return relative_error(function.separated, exact, tol / 10) + 1.01 * reference.error_estimate
    # A few features span far less than their polynomials do. Compare within that span, and add
    # what the reference has outside it; the difference of squares is good to about 1e-6.
    like, exact = function.train.log_weights, reference.separated
    spans, factors = zip(*(site.orthonormal for site in function.features), strict=True)
    within = exact.projected([site.partitions[0] for site in function.features]).train
    within = within.mapped(shared(lambda q: q.T.to(like), spans))
    inside = distance(
        function.train.mapped(shared(lambda r: r.to(like), factors)), within, tol / 10
    )
    share = math.exp(2 * (log_norm(within) - exact.log_norm))
    outside = abs(1 - share) + 1e-15 * (1e3 + abs(exact.log_norm))
    return math.sqrt(min(inside, 1e100) ** 2 * share + outside) + 1.01 * reference.error_estimate


def reference_solution(
    polynomials: TensorProduct, source: Field, tol: float, context: Context
) -> tuple[Function, str]:
    """A solution well within ``tol``; or the best that can be had, and what was in the way."""
    try:
        return TensorProduct.solve(polynomials, source, tol / 10, context.quiet), ""
    except AccuracyError as error:
        if error.best is None or not error.best.error_estimate < 0.1:
            raise AccuracyError.missed(math.inf, tol, error.cause) from None
        return error.best, error.cause


class Refit:
    """Some sources, their reference solutions, and Galerkin solutions in other features."""

    def __init__(
        self,
        solver: TensorProduct,
        sources: Sequence[Field],
        references: Sequence[Function],
        groups: Groups,
        context: Context,
    ) -> None:
        self.context = context
        if reason := unsuitable(solver.equation, groups):
            raise ValueError(reason)
        self.solver, self.groups, self.references = solver, groups, references
        self.layout, self.rng = Layout(solver.form, groups), np.random.default_rng(context.seed)
        known: dict[Constraints, Constraints] = {}
        self._constraints = [
            known.setdefault(c, c) for c in map(solver.equation.boundary.constraints, groups)
        ]
        sign = solver.equation.sign
        self.sources = [
            separated_source(field, Request(math.inf)).scaled(sign) for field in sources
        ]
        self._compact = [reference.compact for reference in references]
        self._mode_vectors = site_mode_vectors(
            [solution for solution in self._compact if not solution.is_zero], groups
        )

    def features(
        self, family: Family, starts: Sequence[Features | None], tol: float, deadline: Deadline
    ) -> list[Features]:
        """Features for each site that should leave about ``tol`` of each solution."""
        zero_faces = self.solver.equation.boundary.zero_faces
        result: list[Features] = []
        kinds: list[tuple] = []
        for group, (partitions, columns), start in zip(
            self.groups, self._mode_vectors, starts, strict=True
        ):
            faces = local_faces(group, zero_faces)
            target = Target(partitions, columns, faces, tol / math.sqrt(len(self.groups)))
            kinds.append((len(group), faces))
            # Where axes are alike, one site's features serve the next.
            alike = start is None and kinds[-2:-1] == kinds[-1:]
            if alike and target.misfit(result[-1]) <= 1.5 * target.tol:
                result.append(result[-1])
            else:
                space = FittedSpace(family, self.rng, deadline, start).refined(target, target.tol)
                assert space.features is not None
                result.append(space.features)
        return result

    def system(self, features: Sequence[Features], tol: float) -> tuple[System, list[Tensor]]:
        """The Galerkin system, and the matrices from its coefficients to those of the features."""
        cut = ridge(tol / math.sqrt(len(self.groups)))

        def basis(site: Features, constraints: Constraints) -> tuple[Basis, Tensor]:
            polynomials, whitening = stand_in(site, cut)
            result = Basis(
                polynomials, constraints, self.context.device, cut if site.dim > 1 else 1e-12
            )
            if not result.free:
                raise AccuracyError(
                    "No combination of these features meets the boundary conditions."
                )
            return result, whitening.to(result.weights) @ result.weights

        bases, heads = zip(*shared(basis, features, self._constraints), strict=True)
        return System(self.layout, bases), list(heads)

    def solutions(self, system: System, tol: float, deadline: Deadline) -> list[Train]:
        """For each source that has a solution other than zero, the coefficients of the free
        functions. The heads are solved for core by core, in the whitened features."""
        limits, result = [self.context.rank_limit] * (len(self.groups) - 1), []
        for source, reference in zip(self.sources, self._compact, strict=True):
            if not reference.is_zero:
                guess = rounded(system.guess(reference), tol)
                problem = equations(system, system.load(source))
                outcome = amen.solve(problem, guess, tol, limits, deadline)
                result.append(rounded(outcome.train, tol / 3))
        return result


class FittedFeatures(TensorProduct):
    """A ``Discretisation`` whose solutions are in a family's features. All else is that of the
    polynomials, in which the reference solutions are found."""

    def __init__(
        self, equation: Equation, tol: float, context: Context, family: Family, groups: Groups
    ) -> None:
        super().__init__(equation, tol / 10, context)
        self.family, self.groups = family, groups

    def solve(
        self, source: Field, tol: float, context: Context, guess: Function | None = None
    ) -> Function:
        reference, cause = reference_solution(self, source, tol, context)
        if reference.separated.is_zero:
            return reference
        refit = Refit(self, [source], [reference], self.groups, context)
        return adapt(self._attempts(refit, tol, cause or SHORTFALL), tol, context, patience=1)

    def _attempts(self, refit: Refit, tol: float, cause: str) -> Iterator[Attempt[Function]]:
        (reference,), deadline, aim = refit.references, refit.context.deadline, tol / 4
        while True:
            features = refit.features(self.family, [None] * len(self.groups), aim, deadline)
            system, heads = refit.system(features, aim)
            (free,) = refit.solutions(system, tol / 20, deadline)
            lift, whole = system.load(refit.sources[0]).lift, system.padded(free)
            whole = whole if lift is None else rounded(Train.stack([whole, lift]), tol / 100)
            u = Function(
                self.equation.box, shared(Combination, features, heads), whole, self.groups
            )
            u = u.with_estimate(error_against(u, reference, tol)).with_companion(reference)
            yield Attempt(u, Estimate(u.error_estimate), diagnosis=cause)
            aim *= max(tol / u.error_estimate / 3, 1e-2)
