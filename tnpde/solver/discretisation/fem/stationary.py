"""Solving a PDE on a mesh to a tolerance, with or without parameters."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from tnpde.core.context import MAX_RANK, Deadline, Report
from tnpde.core.fields.cross import Request
from tnpde.core.fields.field import BlackBox, Field
from tnpde.core.functions.function import Function
from tnpde.core.functions.separated import Separated
from tnpde.core.limits import AccuracyError
from tnpde.core.spaces.fem.mesh import Mesh
from tnpde.solver.discretisation.fem.discrete import Discrete, factorised
from tnpde.solver.discretisation.fem.expansions import AffineProblem, coefficients_at, draw
from tnpde.solver.discretisation.fem.fresh_solves import FreshSolves, validation_points
from tnpde.solver.discretisation.fem.interfaces import Interfaces
from tnpde.solver.discretisation.fem.reduced_basis import Reduced, pod_basis
from tnpde.solver.discretisation.fem.refinement import Pair, Refined, refine
from tnpde.solver.discretisation.tensor.sensitivity import no_solution
from tnpde.solver.problems.equation import Equation

_CHECKS = 16  # solves at fresh parameters, for each estimate that decides


def resolved(
    equation: Equation,
    source: Field,
    tol: float,
    rng: np.random.Generator,
    deadline: Deadline,
    report: Report,
) -> tuple[Discrete, Refined]:
    """The problem in finite elements that solve it to ``tol``, in the mean over the parameters."""
    assert isinstance(equation.domain, Mesh)
    discrete: Discrete

    def solver(count: int) -> Callable[[Pair], tuple[np.ndarray, np.ndarray]]:
        def solve(pair: Pair) -> tuple[np.ndarray, np.ndarray]:
            nonlocal discrete
            discrete = Discrete(equation, source, pair.fine)
            y = draw(discrete, count, rng)
            coarse = Discrete(equation, source, pair.coarse)
            solutions = coarse.solve(y), discrete.solve(y)
            share, excess = discrete.excess
            if share > tol and abs(coarse.excess[1] - excess) < abs(excess) / 100:
                raise no_solution(equation.sign * excess)  # it is no error of quadrature
            return solutions

        return solve

    mesh = equation.domain
    for count, aim in ((3, 0.8 * tol), (_CHECKS, tol)) if equation.box.random else ((1, tol),):
        result = refine(equation, [source], solver(count), aim, deadline, report, mesh)
        mesh = result.pair.base
        if result.obstacle:
            break
    if discrete.excess[0] > max(tol, result.error):
        raise no_solution(equation.sign * discrete.excess[1])
    if isinstance(source, BlackBox) and not result.columns.any():
        raise AccuracyError(
            f"{source.name} was zero at every sample, so it may hide a narrow peak."
        )
    return discrete, result


def solve_on_mesh(
    equation: Equation,
    source: Field,
    tol: float,
    max_rank: int | None,
    device: torch.device,
    seed: int,
    deadline: Deadline,
    report: Report,
) -> Function:
    rng, random = np.random.default_rng(seed), bool(equation.box.random)
    discrete, (_, snapshots, error, obstacle) = resolved(
        equation, source, tol * (0.6 if random else 1), rng, deadline, report
    )
    best = discrete.space.function(equation.box, snapshots[:, :1], Separated.constant()).to(device)
    best = best.with_estimate(math.inf if random and snapshots.any() else error)
    aim, inside = tol / 10, discrete.space.region()
    while best.error_estimate > tol and not obstacle:
        affine = AffineProblem(discrete, Request(aim / 3, deadline=deadline, seed=seed))
        interior, basis, missed = snapshots[:, :0], snapshots[:, :0], math.inf
        while missed > aim and not deadline.passed:
            y = draw(discrete, 8 + interior.shape[1] // 4, rng)
            fresh = discrete.solve(y)
            size = inside.squares(fresh)
            fresh = fresh - affine.lifts @ coefficients_at(affine.data, y)
            fresh[discrete.fixed] = 0
            if interior.size:
                rest = fresh - basis @ (basis.T @ (inside.matrix() @ fresh))
                missed = math.sqrt(inside.squares(rest) / size)
            interior = np.c_[interior, fresh]
            basis = pod_basis(inside, interior, aim / 5)
        if deadline.passed:
            obstacle = deadline.failure.cause
            break
        reduced = Reduced(affine, basis, device)
        function, obstacle = reduced.solve(aim, max_rank or MAX_RANK, deadline)
        suspects = validation_points(discrete, _CHECKS, rng, partial(reduced.misfits, function))
        estimate = error + FreshSolves(discrete, *suspects).error_of(function)
        report(estimate)
        if estimate > max(tol, 0.8 * best.error_estimate):
            obstacle = obstacle or "the dependence on the parameters is too rough"
        best = function.with_estimate(estimate) if estimate < best.error_estimate else best
        aim /= 5
    if best.error_estimate > tol:
        raise AccuracyError.missed(best.error_estimate, tol, obstacle or "", best)
    return best


def interpolated(equation: Equation, field: Field) -> Function:
    """A rough function for a field on the PDE's mesh, averaged over any parameters."""
    assert isinstance(equation.domain, Mesh)
    discrete = Discrete(
        replace(equation, sign=1.0),
        field,
        Pair.first(equation.domain, Interfaces([field]), 0.1).fine,
    )
    y = draw(discrete, 16, np.random.default_rng(0))
    moments = discrete.total([own for own in discrete.loads if own.field is field], y).mean(1)
    columns = factorised(discrete.space.region().matrix())(moments)[:, None]
    return discrete.space.function(equation.box, columns, Separated.constant())
