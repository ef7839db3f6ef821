"""The discretisation of an equation on a mesh."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import sympy as sp
import torch

from tnpde.core.context import Context
from tnpde.core.fields.field import BlackBox, Field
from tnpde.core.functions.autograd import Derivatives
from tnpde.core.functions.function import Function
from tnpde.solver.discretisation.fem.evolution import BlownUp, Vanished, evolved_on_mesh
from tnpde.solver.discretisation.fem.shift_invert import lowest_on_mesh
from tnpde.solver.discretisation.fem.stationary import interpolated, solve_on_mesh
from tnpde.solver.discretisation.protocol import Eigenpairs
from tnpde.solver.problems.equation import Equation, Problem
from tnpde.solver.problems.nonlinearity import Nonlinearity, U


class FiniteElement:
    """A ``Discretisation`` by Lagrange elements of two degrees, on a mesh that adapts."""

    def __init__(self, equation: Equation) -> None:
        self.equation = equation

    def solve(
        self, source: Field, tol: float, context: Context, guess: Function | None = None
    ) -> Function:
        c = context
        return solve_on_mesh(
            self.equation, source, tol, c.max_rank, c.device, c.seed, c.deadline, c.report
        )

    def eigenpairs(self, count: int, tol: float, context: Context) -> Eigenpairs:
        return Eigenpairs(
            *lowest_on_mesh(
                self.equation, count, tol, context.seed, context.deadline, context.report
            )
        )

    def approximate(self, field: Field, context: Context) -> Function:
        return interpolated(self.equation, field).to(context.device)

    def distance(self, new: Function, old: Function) -> float:
        return math.exp((new - old).log_norm() - new.log_norm())

    def resolving(self, source: Field, tol: float, context: Context) -> FiniteElement:
        return FiniteElement(self.equation)

    def with_equation(self, equation: Equation, tol: float, context: Context) -> FiniteElement:
        return FiniteElement(equation)

    def linearised(
        self,
        problem: Problem,
        at: Function,
        tol: float,
        jacobian_tol: float,
        context: Context,
        frozen: sp.Expr | None = None,
    ) -> tuple[FiniteElement, Field]:
        equation, box = problem.equation, problem.equation.box
        assert equation.nonlinearity is not None
        derivative = (equation.nonlinearity if frozen is None else Nonlinearity(frozen)).derivative

        def composed(expr: sp.Expr, extra: Field | None = None) -> Field:
            def values(points: torch.Tensor) -> np.ndarray:
                unit = box.to_unit(points, points)
                given = 0.0 if extra is None else extra.at(unit).numpy()
                u = at.at_unit(unit.to(at.device)).cpu().numpy()
                return given + Nonlinearity(expr).at(
                    box, points.numpy().T, u, math.exp(at.separated.log_norm)
                )

            return BlackBox(values, box, "nonlinearity")

        right = composed(derivative.expr * U - equation.nonlinearity.expr, problem.source)
        return FiniteElement(
            equation.with_reaction(composed(derivative.expr), equation.sign)
        ), right

    def derivatives(
        self, u: Function, rates: Sequence[Problem], tol: float, context: Context
    ) -> Derivatives:
        raise NotImplementedError

    def rayleigh_quotients(
        self, u: Function, rates: Sequence[Problem], tol: float, context: Context
    ) -> list[float]:
        raise NotImplementedError


class MeshEvolution:
    """A ``Propagator`` on a mesh. Each time gets its own steps and its own refinement."""

    def __init__(self, problem: Problem, t_end: float, tol: float) -> None:
        self.problem, self.t_end, self.tol = problem, t_end, tol
        self.last: tuple[float, Function] | None = None

    def run(self, context: Context) -> None:
        try:
            self.at(self.t_end, context)
        except Vanished:
            pass  # earlier times are still to be had
        except BlownUp as error:
            self.t_end = error.best
            raise

    def at(self, time: float, context: Context) -> Function:
        if self.last is None or self.last[0] != time:
            p, c = self.problem, context
            u = evolved_on_mesh(
                p.equation, p.initial, p.source, time, self.tol, c.seed, c.deadline, c.report
            )
            self.last = time, u.to(c.device)
        return self.last[1]

    def derivatives(self, time: float, rates: Sequence[Problem], context: Context) -> Derivatives:
        raise NotImplementedError
