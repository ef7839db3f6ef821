"""The lowest eigenpairs of a symmetric operator on a mesh, to a tolerance."""

from dataclasses import replace

import numpy as np
from scipy.sparse.linalg import LinearOperator, eigsh

from tnpde.core.context import Deadline, Report
from tnpde.core.fields.field import as_field
from tnpde.core.functions.function import Function
from tnpde.core.functions.separated import Separated
from tnpde.core.limits import AccuracyError
from tnpde.core.spaces.fem.mesh import Mesh
from tnpde.solver.discretisation.fem.discrete import Discrete, factorised
from tnpde.solver.discretisation.fem.elements import INSIDE, Space
from tnpde.solver.discretisation.fem.refinement import Pair, refine
from tnpde.solver.problems.equation import Equation


def _pairs(
    equation: Equation, space: Space, count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    discrete, nowhere = (
        Discrete(
            replace(equation, stationary=False), as_field(0, equation.box, "The source"), space
        ),
        np.empty((1, 0)),
    )
    free, size = discrete.free, float(equation.box.lengths.max())
    matrix, mass = (
        own[free][:, free] for own in (discrete.operator(nowhere), space.region().matrix())
    )
    # A shift below the spectrum, from the least value of each coefficient.
    least = [
        (form, discrete.sample(form, nowhere).min() * form.parts[0].scale)
        for form in discrete.forms
    ]
    diffusion = min(own for form, own in least if form.parts[0].test == form.parts[0].trial != ())
    shift = -diffusion / size**2
    for form, own in least:
        if any(not part.trial for part in form.parts):
            shift += (
                min(own, 0)
                if form.region == INSIDE
                else -8 * min(own, 0) * (min(own, 0) / diffusion - 1 / size)
            )
    inverse = LinearOperator(matrix.shape, factorised(matrix - shift * mass), dtype=float)
    start = np.random.default_rng(seed).standard_normal(len(free))
    values, vectors = eigsh(matrix, count, mass, shift, v0=start, OPinv=inverse)
    columns = np.zeros((space.size, count))
    columns[free] = vectors[:, values.argsort()]
    return np.sort(values), columns


def lowest_on_mesh(
    equation: Equation, count: int, tol: float, seed: int, deadline: Deadline, report: Report
) -> tuple[np.ndarray, list[Function]]:
    """Eigenvalues, and eigenfunctions of any norm, or ``AccuracyError``."""
    assert isinstance(equation.domain, Mesh)
    values, mesh = np.empty(0), equation.domain
    while len(mesh.cells) < 4 * count + 20:
        mesh = mesh.refined()

    def solve(pair: Pair) -> tuple[np.ndarray, np.ndarray]:
        """Each fine vector beside its projection on the coarse ones of its eigenspace. The mesh
        splits a repeated eigenvalue by no more than the two spaces disagree on it."""
        nonlocal values
        (rough, coarse), (values, fine) = (
            _pairs(equation, own, count + 4, seed) for own in (pair.coarse, pair.fine)
        )
        inside, width = pair.fine.region(), tol * np.ptp(values) / count + 2 * abs(rough - values)
        overlaps = (pair.jets[()] @ coarse).T @ (inside.weights[:, None] * (inside.jets[()] @ fine))
        return (coarse @ (overlaps * (abs(values[:, None] - values) <= width)))[:, :count], fine[
            :, :count
        ]

    pair, columns, error, obstacle = refine(
        equation, [], solve, tol / count**0.5, deadline, report, mesh
    )
    functions = [
        pair.fine.function(equation.box, own[:, None], Separated.constant()) for own in columns.T
    ]
    result = values[:count], [own.with_estimate(error * count**0.5) for own in functions]
    if obstacle:
        raise AccuracyError.missed(error * count**0.5, tol, obstacle, result)
    return result
