"""Semilinear problems by Newton's method, with each step an adaptive linear solve."""

import math
from collections.abc import Iterator
from dataclasses import replace

import sympy as sp

from tnpde.core.adapt import Attempt, adapt
from tnpde.core.context import Context
from tnpde.core.estimate import Estimate
from tnpde.core.fields.field import Field, as_field
from tnpde.core.functions.function import Function
from tnpde.core.limits import AccuracyError
from tnpde.solver.discretisation.protocol import ROUGH, Discretisation
from tnpde.solver.problems.equation import Problem
from tnpde.solver.problems.nonlinearity import Nonlinearity, U, Undefined

_CONTRACTION = 0.7  # that each undamped step must reach, which keeps the iterates on one branch
_LEAST_DAMPING = 1 / 64
_TURN = 0.7  # the distance between the unit secant and tangent of a branch: about 40°


class Diverged(Exception):
    """Newton's method did not contract from its start."""


class Newton:
    """An inexact Newton method on any discretisation. ``linear`` is that of its last step."""

    def __init__(self, discretisation: Discretisation, source: Field, context: Context) -> None:
        self.discretisation = self.linear = discretisation
        self.equation, self.source, self.context = discretisation.equation, source, context
        assert self.equation.nonlinearity is not None
        self.expr = self.equation.nonlinearity.expr

    def _problem(self, expr: sp.Expr) -> Problem:
        return Problem.stationary(
            replace(self.equation, nonlinearity=Nonlinearity(expr)), self.source
        )

    def converged(
        self, u: Function, tol: float, expr: sp.Expr | None = None, damped: bool = False
    ) -> Function:
        """The solution to ``tol`` from a start, perhaps for another nonlinearity ``expr``."""
        self.linear = self.discretisation.resolving(self.source, tol, self.context)
        problem = self._problem(self.expr if expr is None else expr)
        # Whether the steps make progress is for the test of contraction to say.
        return adapt(self._steps(problem, u, tol, damped), tol, self.context, patience=60)

    def _steps(
        self, problem: Problem, u: Function, tol: float, damped: bool
    ) -> Iterator[Attempt[Function]]:
        context, damping = self.context.quiet, 1.0
        last, ends = math.inf, (u, u)  # the last step's size, and its two ends
        for _ in range(60):
            stepped = math.isfinite(last)
            expected = min(last**2, u.error_estimate or 1.0, 1.0)
            aim = max(tol / 2, min(ROUGH, expected * max(expected, 1e-4)))
            jacobian_tol = max(1e-5, min(expected, 0.1) / 30)
            try:
                linear, source = self.linear.linearised(problem, u, aim, jacobian_tol, context)
                new, self.linear = linear.solve(source, aim, context, u), linear
            except (Undefined, AccuracyError) as error:
                if isinstance(error, AccuracyError) and (last < 0.01 or context.deadline.passed):
                    raise
                cause = getattr(error, "cause", str(error))
            else:
                change = self._distance(new, u)
                growth = min(new.separated.log_norm - u.separated.log_norm, 50) if change else 0.0
                ratio = change * math.exp(growth) / last
                noise = 2 * (aim + min(u.error_estimate, 1) * stepped)
                if ratio <= (1.0 if damped else _CONTRACTION) or change <= noise:
                    # What is left after a step is about the next one.
                    rate = (
                        min(max(ratio, 10 * jacobian_tol), _CONTRACTION)
                        if stepped
                        else _CONTRACTION
                    )
                    estimate = Estimate(new.error_estimate, change * rate / (1 - rate))
                    ends, u = (u, new), new.with_estimate(estimate.total)
                    last, damping = change or last, 1.0
                    yield Attempt(u, estimate)
                    continue
                cause = "Newton's method did not contract"
            if not (damped and stepped) or (damping := damping / 2) < _LEAST_DAMPING:
                raise Diverged(cause)
            u = (ends[0] + damping * (ends[1] - ends[0])).with_estimate(1.0)
        raise Diverged("Newton's method did not converge")

    def _distance(self, new: Function, old: Function) -> float:
        if new.separated.is_zero:
            return float(not old.separated.is_zero)
        return self.linear.distance(new, old)

    def continued(self, tol: float) -> Function:
        """The solution on the branch from N = 0, along which N is switched on by a factor."""
        equation, rough = self.equation, max(tol, ROUGH)
        # Without N, such a problem has no unique solution. So the homotopy starts from N = u.
        shift = equation.sign * U * int(equation.annihilates_constants)
        start = replace(equation, nonlinearity=None)
        start = start.with_reaction(as_field(1, start.box, "reaction")) if shift else start
        linear = self.discretisation.resolving(self.source, rough, self.context)
        u = linear.with_equation(start, rough, self.context).solve(
            self.source, rough, self.context.quiet
        )
        reached, step, squeezed, before = 0.0, 1.0, False, shift
        while reached < 1:
            share = min(1.0, reached + step)
            scaled = self.expr.xreplace({U: share * U}) if squeezed else self.expr
            expr = self.expr if share == 1 else share * scaled + (1 - share) * shift
            try:
                new = self.converged(u.with_estimate(1.0), rough, expr)
                self._check_branch(u, new, before, expr)
                u, reached, step, before = new, share, 2 * (share - reached), expr
            except AccuracyError as error:
                raise error.missed(math.inf, tol, error.cause, u.with_estimate(math.inf)) from None
            except Diverged as failure:
                step = (share - reached) / (2 if reached else 8)
                # No factor tames an exponential of a large solution. Its argument shrinks too.
                squeezed = squeezed or (not reached and step < 1e-3)
                if step < 1e-3 * reached or step < 1e-12:
                    cause = (
                        f"the problem seems to have no solution. The branch from N = 0 ends where "
                        f"the nonlinearity is {reached:.3g} of its size ({failure}). For another "
                        f"branch, give guess="
                    )
                    best = u.with_estimate(math.inf)
                    raise AccuracyError.missed(math.inf, tol, cause, best) from None
        return u if u.error_estimate <= tol else self.damped(u, tol)

    def _check_branch(self, old: Function, new: Function, before: sp.Expr, after: sp.Expr) -> None:
        """Past an eigenvalue of the Jacobian, Newton's method may contract to another branch. Its
        secant then points away from this branch's tangent."""
        rising = (self.equation.sign * after.diff(U)).is_nonnegative
        if rising or self._distance(new, old) < 20 * ROUGH:
            return
        context = self.context.quiet
        try:
            linear, source = self.linear.linearised(
                self._problem(after), old, ROUGH, ROUGH, context, before
            )
            steps = new - old, linear.solve(source, ROUGH, context, old) - old
        except (Undefined, AccuracyError) as error:
            raise Diverged(getattr(error, "cause", str(error))) from None
        secant, tangent = (step.rescaled(1.0, -float(step.log_norm())) for step in steps)
        if not (secant - tangent).norm() < _TURN:
            raise Diverged("the branch turns")

    def damped(self, guess: Function, tol: float) -> Function:
        """The solution that damped steps reach from a guess."""
        try:
            return self.converged(guess, tol, damped=True)
        except Diverged as failure:
            cause = f"{failure}. The problem may have no solution nearby. Try another guess"
            raise AccuracyError.missed(math.inf, tol, cause) from None
