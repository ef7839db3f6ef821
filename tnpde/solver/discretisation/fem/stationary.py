"""Solving a PDE on a mesh to a tolerance, with or without parameters."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from tnpde.core.fields.cross import Request
from tnpde.core.fields.field import BlackBox, Field
from tnpde.core.functions.function import Function
from tnpde.core.functions.separated import Separated
from tnpde.core.limits import AccuracyError, Deadline
from tnpde.core.spaces.fem.mesh import Mesh
from tnpde.solver.discretisation.fem.discrete import Discrete, factorised
from tnpde.solver.discretisation.fem.expansions import AffineProblem, coefficients_at, draw
from tnpde.solver.discretisation.fem.fresh_solves import FreshSolves, validation_points
from tnpde.solver.discretisation.fem.interfaces import Interfaces
from tnpde.solver.discretisation.fem.reduced_basis import Reduced, pod_basis
from tnpde.solver.discretisation.fem.refinement import Pair, Refined, refine
from tnpde.solver.discretisation.tensor.linear import MAX_RANK, Report
from tnpde.solver.discretisation.tensor.sensitivity import no_solution
from tnpde.solver.problems.pde import PDE

_CHECKS = 16  # solves at fresh parameters, for each estimate that decides


def resolved(
    pde: PDE,
    source: Field,
    tol: float,
    rng: np.random.Generator,
    deadline: Deadline,
    report: Report,
) -> tuple[Discrete, Refined]:
    """The problem in finite elements that solve it to ``tol``, in the mean over the parameters."""
    assert isinstance(pde.domain, Mesh)
    discrete: Discrete

    def solver(count: int) -> Callable[[Pair], tuple[np.ndarray, np.ndarray]]:
        def solve(pair: Pair) -> tuple[np.ndarray, np.ndarray]:
            nonlocal discrete
            discrete = Discrete(pde, source, pair.fine)
            y = draw(discrete, count, rng)
            coarse = Discrete(pde, source, pair.coarse)
            solutions = coarse.solve(y), discrete.solve(y)
            share, excess = discrete.excess
            if share > tol and abs(coarse.excess[1] - excess) < abs(excess) / 100:
                raise no_solution(pde.sign * excess)  # it is no error of quadrature
            return solutions

        return solve

    mesh = pde.domain
    for count, aim in ((3, 0.8 * tol), (_CHECKS, tol)) if pde.box.random else ((1, tol),):
        result = refine(pde, [source], solver(count), aim, deadline, report, mesh)
        mesh = result.pair.base
        if result.obstacle:
            break
    if discrete.excess[0] > max(tol, result.error):
        raise no_solution(pde.sign * discrete.excess[1])
    if isinstance(source, BlackBox) and not result.columns.any():
        raise AccuracyError(
            f"{source.name} was zero at every sample, so it may hide a narrow peak."
        )
    return discrete, result


def solve_on_mesh(
    pde: PDE,
    source: Field,
    tol: float,
    max_rank: int | None,
    device: torch.device,
    seed: int,
    deadline: Deadline,
    report: Report,
) -> Function:
    rng, random = np.random.default_rng(seed), bool(pde.box.random)
    discrete, (_, snapshots, error, obstacle) = resolved(
        pde, source, tol * (0.6 if random else 1), rng, deadline, report
    )
    best = discrete.space.function(pde.box, snapshots[:, :1], Separated.constant()).to(device)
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
            obstacle = deadline.complaint
            break
        reduced = Reduced(affine, basis, device)
        function, obstacle = reduced.solve(aim, max_rank or MAX_RANK, deadline)
        suspects = validation_points(discrete, _CHECKS, rng, partial(reduced.misfits, function))
        estimate = error + FreshSolves(discrete, *suspects).error_of(function)
        report(estimate)
        if estimate > max(tol, 0.8 * best.error_estimate):
            obstacle = obstacle or "the dependence on the parameters is too rough. Loosen tol"
        best = function.with_estimate(estimate) if estimate < best.error_estimate else best
        aim /= 5
    if best.error_estimate > tol:
        raise AccuracyError.missed(best.error_estimate, tol, obstacle or "", best)
    return best


def interpolated(pde: PDE, field: Field) -> Function:
    """A rough function for a field on the PDE's mesh, averaged over any parameters."""
    assert isinstance(pde.domain, Mesh)
    discrete = Discrete(
        pde.altered(sign=1.0), field, Pair.first(pde.domain, Interfaces([field]), 0.1).fine
    )
    y = draw(discrete, 16, np.random.default_rng(0))
    moments = discrete.total([own for own in discrete.loads if own.field is field], y).mean(1)
    columns = factorised(discrete.space.region().matrix())(moments)[:, None]
    return discrete.space.function(pde.box, columns, Separated.constant())
