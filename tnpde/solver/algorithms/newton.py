"""Semilinear problems by Newton's method, with each step an adaptive linear solve."""

import math
from collections.abc import Sequence

import sympy as sp

from tnpde.core.fields.field import Expression, Field, separated_source
from tnpde.core.functions.function import Function
from tnpde.core.functions.separated import relative_error
from tnpde.core.limits import MAX_FEATURES, AccuracyError
from tnpde.core.spaces import hp
from tnpde.core.spaces.fem.mesh import Mesh
from tnpde.solver.algorithms.linearised import linearised
from tnpde.solver.discretisation.fem.stationary import interpolated, solve_on_mesh
from tnpde.solver.discretisation.tensor.hierarchy import Spaces
from tnpde.solver.discretisation.tensor.linear import Refinement
from tnpde.solver.discretisation.tensor.settings import Settings
from tnpde.solver.problems.nonlinearity import U, Undefined
from tnpde.solver.problems.pde import PDE
from tnpde.solver.problems.terms import Part

ROUGH = 1e-3  # the tolerance of steps that only find the way


class Diverged(Exception):
    """Newton's method did not contract from its start."""


class Newton:
    """``run`` is the last linear solve on a box."""

    def __init__(self, pde: PDE, source: Field, settings: Settings) -> None:
        assert pde.nonlinearity is not None
        self.pde = pde
        self.source = source
        self.settings = settings
        self.expr = pde.nonlinearity.expr
        self.run: Refinement
        self._spaces: Sequence[hp.Space] = ()
        self._data_size = MAX_FEATURES

    def _refinement(
        self, pde: PDE, source: Field, tol: float, start: Function | None
    ) -> Refinement:
        solver = self.settings.solver(pde, tol, self._spaces)
        run = Refinement(solver, source, tol, self.settings.deadline, start=start)
        if tol >= ROUGH:  # a rough step that needs far more than the data has gone astray
            run.max_size = min(run.max_size, 400 + 4 * self._data_size)
        return run

    def linear(self, pde: PDE, source: Field, tol: float, start: Function | None) -> Function:
        own = self.settings
        if isinstance(pde.domain, Mesh):
            return solve_on_mesh(
                pde,
                source,
                tol,
                own.max_rank,
                own.device,
                own.seed,
                own.deadline,
                lambda error: None,
            )
        self.run = self._refinement(pde, source, tol, start)
        result, self._spaces = self.run.run(), self.run.spaces
        return result

    def distance(self, new: Function, old: Function) -> float:
        if new.separated.is_zero:
            return float(not old.separated.is_zero)
        if new.on_mesh:
            return math.exp((new - old).log_norm() - new.log_norm())
        return relative_error(old.separated, new.separated)

    def _see_data(self, tol: float) -> None:
        """Start from meshes that see the problem's own data. The linear problems' fields are made
        of iterates, and following every detail of those would refine without end."""
        if not isinstance(self.pde.domain, Mesh):
            solver = self.settings.solver(self.pde, tol, ())
            source = separated_source(self.source, self.settings.request(tol / 100))
            self._spaces = solver.seeing(solver.spaces, source, tol)
            self._data_size = max(own.size for own in self._spaces)

    def converged(
        self, u: Function, tol: float, expr: sp.Expr | None = None, damped: bool = False
    ) -> Function:
        """The solution to ``tol``, from a start. Unless it is ``damped``, every step must contract,
        which keeps the iterates on the start's own branch."""
        self._see_data(tol)
        expr, best, damping = self.expr if expr is None else expr, None, 1.0
        last, previous = math.inf, (u, u)  # the last step's size, and its two ends
        for _ in range(60):
            expected = min(last**2, u.error_estimate or 1.0, 1.0)
            aim = max(tol / 2, min(ROUGH, expected * max(expected, 1e-4)))
            rough = max(1e-5, min(expected, 0.1) / 30)
            try:
                problem = linearised(
                    self.pde, self.source, expr, u, aim / 30, self.settings.request(rough)
                )
                new = self.linear(*problem, aim, u)
                change = self.distance(new, u)
                noise = 2 * (aim + min(u.error_estimate, 1) * (best is not None))
            except (Undefined, AccuracyError) as error:
                near = best is not None and last < 0.01
                if isinstance(error, AccuracyError) and (near or self.settings.deadline.passed):
                    raise AccuracyError.missed(
                        best.error_estimate if best else math.inf, tol, error.cause, best
                    ) from None
                new, change, noise, cause = u, math.inf, 0.0, getattr(error, "cause", str(error))
            else:
                cause = "Newton's method did not contract"
            shrink = (
                math.exp(min(new.separated.log_norm - u.separated.log_norm, 50)) if change else 1.0
            )
            ratio = change * shrink / last if math.isfinite(change) else math.inf
            if not ratio <= (1.0 if damped else 0.7) and not change <= noise:
                if not damped or (damping := damping / 2) < 1 / 64 or not math.isfinite(last):
                    raise Diverged(cause)
                u = (previous[0] + damping * (previous[1] - previous[0])).with_estimate(1.0)
                continue
            # What is left after a step is about the next one.
            rate = min(max(ratio, 10 * rough), 0.7) if best is not None else 0.7
            best = new.with_estimate(new.error_estimate + change * rate / (1 - rate))
            self.settings.report(best.error_estimate)
            if best.error_estimate <= tol:
                return best
            u, last, previous, damping = best, change or last, (u, new), 1.0
        raise Diverged("Newton's method did not converge")

    def continued(self, tol: float) -> Function:
        """The solution on the branch from N = 0, along which N is switched on by a factor."""
        pde, boundary = self.pde, self.pde.boundary
        constant_null_space = not (boundary.fixed or boundary.transfers) and all(
            p.trial is not None for p in pde.parts
        )
        homotopy_shift = (
            pde.sign * U * int(constant_null_space)
        )  # without N, such a problem has no unique solution
        u = self.linear(*self._at_zero(homotopy_shift), max(tol, ROUGH), None)
        reached, step, squeezed, before = 0.0, 1.0, False, homotopy_shift
        while reached < 1:
            share = min(1.0, reached + step)
            scaled = self.expr.xreplace({U: share * U}) if squeezed else self.expr
            expr = self.expr if share == 1 else share * scaled + (1 - share) * homotopy_shift
            try:
                new = self.converged(u.with_estimate(1.0), max(tol, ROUGH), expr)
                self._check_branch(u, new, before, expr)
                u, reached, step, before = new, share, 2 * (share - reached), expr
            except AccuracyError as error:
                raise AccuracyError.missed(
                    math.inf, tol, error.cause, u.with_estimate(math.inf)
                ) from None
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
        return u if u.error_estimate <= tol else self.from_guess(u, tol)

    def _check_branch(self, old: Function, new: Function, before: sp.Expr, after: sp.Expr) -> None:
        """Past an eigenvalue of the Jacobian, Newton's method may contract to another branch. Its
        secant then points away from this branch's tangent."""
        rising = (self.pde.sign * after.diff(U)).is_nonnegative
        if rising or self.distance(new, old) < 20 * ROUGH:
            return
        kept = vars(self).copy()
        try:
            request = self.settings.request(ROUGH)
            problem = linearised(self.pde, self.source, after, old, ROUGH / 30, request, before)
            steps = new - old, self.linear(*problem, ROUGH, old) - old
        except (Undefined, AccuracyError) as error:
            raise Diverged(getattr(error, "cause", str(error))) from None
        finally:
            vars(self).update(kept)
        secant, tangent = (own.rescaled(1.0, -float(own.log_norm())) for own in steps)
        if not (secant - tangent).norm() < 0.7:
            raise Diverged("the branch turns")

    def _at_zero(self, homotopy_shift: sp.Expr) -> tuple[PDE, Field]:
        one = Part(Expression(sp.Integer(1), self.pde.box, "reaction"))
        return self.pde.altered(
            nonlinearity=None, parts=(*self.pde.parts, *[one] * (homotopy_shift != 0))
        ), self.source

    def guessed(self, guess: Field, tol: float) -> Function:
        """The solution that damped steps reach from a field."""
        pde, rough = self.pde, self.settings.request(ROUGH)
        if isinstance(pde.domain, Mesh):
            start = interpolated(pde, guess)
        else:
            start = Function.of(pde.box, guess.separated(rough)).to(self.settings.device)
        return self.from_guess(start.with_estimate(1.0), tol)

    def jacobian(self, u: Function, tol: float) -> Spaces:
        """The last linear system, with the derivative of N as accurate as the solution."""
        pde = linearised(
            self.pde, self.source, self.expr, u, tol / 100, self.settings.request(tol)
        )[0]
        return self.settings.solver(pde, tol, self._spaces).hierarchy, self._spaces

    def from_guess(self, guess: Function, tol: float) -> Function:
        try:
            return self.converged(guess, tol, damped=True)
        except Diverged as failure:
            cause = f"{failure}. The problem may have no solution nearby. Try another guess"
            raise AccuracyError.missed(math.inf, tol, cause) from None
