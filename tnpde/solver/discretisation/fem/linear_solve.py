"""A mesh on which a stationary linear problem is solved to a tolerance."""

from functools import partial

import numpy as np

from tnpde.core.context import Context
from tnpde.core.estimate import Estimate
from tnpde.core.fields.field import BlackBox, Field
from tnpde.core.limits import AccuracyError
from tnpde.solver.discretisation.fem.discrete import Discrete, Inverse
from tnpde.solver.discretisation.fem.factors import Factoriser
from tnpde.solver.discretisation.fem.fresh_solves import CHECKS, outliers, with_outliers
from tnpde.solver.discretisation.fem.refinement import CONTRAST, MeshSpaces, Solutions, refine
from tnpde.solver.discretisation.fem.uniqueness import check_range, coercive, unsettled_mode
from tnpde.solver.discretisation.protocol import singular
from tnpde.solver.discretisation.tensor.sensitivity import no_solution
from tnpde.solver.problems.equation import Equation

GUIDES = 3  # values of the parameters for which a mesh is refined, before more confirm it
GUIDE_SHARE = 0.8  # of the tolerance, so that the confirmation seldom refines again
SPACE_SHARE = 0.6  # of the tolerance, for the mesh of a problem with parameters


class StationarySolve:
    """The two-level solves of one problem, to a ``share`` of ``tol``. ``discrete`` is the last fine
    level, and ``rare`` holds the parameters at which a field is an outlier."""

    def __init__(
        self, equation: Equation, source: Field, tol: float, context: Context, share: float = 1.0
    ) -> None:
        self.equation, self.source, self.context = equation, source, context
        self.tol, self.share, self.aim = tol, share, share * tol
        self.factoriser = Factoriser(len(equation.box.space), tol, context)
        self.rng = np.random.default_rng(context.seed)
        self.rare = np.empty((0, len(equation.box.random)))

    def _solutions(self, count: int, spaces: MeshSpaces) -> Solutions:
        coarse, fine = (
            Discrete(self.equation, self.source, space, self.factoriser)
            for space in (spaces.coarse, spaces.fine)
        )
        self.discrete, y = fine, np.r_[fine.draw(count, self.rng), self.rare]
        shared = 1 if any(map(fine.varies, fine.forms)) else len(y)
        inverses = [Inverse(level, level.form(y[:1])) for level in (coarse, fine)]
        stable, unsettled = coercive(fine, inverses[1].form), None
        if not stable:
            unsettled = unsettled_mode(spaces, fine, inverses[0], inverses[1], self.context.seed)
        columns = [level.solution(inverses.pop(0), y[:shared]) for level in (coarse, fine)]
        if shared < len(y):
            columns = [np.c_[columns[0], coarse.solve(y[1:])], np.c_[columns[1], fine.solve(y[1:])]]
        share, excess = fine.excess
        if share > self.aim and abs(coarse.excess[1] - excess) < abs(excess) / 100:
            raise no_solution(self.equation.sign * excess)  # it is no error of quadrature
        weights = with_outliers(columns[1], count)
        return Solutions(
            spaces,
            columns[0] * weights,
            columns[1] * weights,
            Estimate(data=share * (share > self.aim), rounding=max(coarse.rounding, fine.rounding)),
            unsettled=unsettled,
            cause=CONTRAST if stable else singular(self.equation),
        )

    def run(self, spaces: MeshSpaces, given: bool = True) -> Solutions:
        """The solutions in spaces that meet the tolerance, in the mean over the parameters. A
        problem that the user has ``given``, unlike a Newton step, is checked for a resonance
        in their range, and for a callable source that only samples to zero."""
        equation, context, tol = self.equation, self.context, self.tol
        best = partial(Solutions.function, box=equation.box, context=context)
        if equation.box.random:
            first = Discrete(equation, self.source, spaces.fine, self.factoriser)
            if given:
                check_range(first, self.rng)
            self.rare, guided = outliers(first, self.rng), partial(self._solutions, GUIDES)
            spaces = refine(
                equation, spaces, guided, tol, context, best, GUIDE_SHARE * self.share
            ).spaces
        solve = partial(self._solutions, CHECKS if equation.box.random else 1)
        result = refine(equation, spaces, solve, tol, context, best, self.share)
        if equation.box.random and given and result.spaces.fine is not first.space:
            check_range(self.discrete, self.rng)
        if isinstance(self.source, BlackBox) and given and not result.fine.any():
            raise AccuracyError(
                f"{self.source.name} was zero at every sample, so it may hide a narrow peak. Write "
                f"it as a SymPy expression, or pass the number 0 if it is zero."
            )
        return result
