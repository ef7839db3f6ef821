"""Flows whose speed along one axis depends on the others, at high Péclet numbers."""

import numpy as np
import pytest
import scipy.stats
import sympy as sp

import tnpde as tn
from benchmarks.catalogue import demanding
from benchmarks.catalogue.references import true_error
from tnpde.solver.algorithms.time.marching import March

PATIENT = tn.Galerkin(time_limit=600)


def glazing(x, y, speed):
    return [2 * speed * y * (1 - x**2), -2 * speed * x * (1 - y**2)]


def test_an_uncertain_flow_in_a_plane_agrees_with_sparse_solves_at_single_speeds():
    box, parameters = tn.Box([(-1, 1)] * 2), tn.Parameters([scipy.stats.uniform(500, 1000)])
    (x, y), (speed,) = box.x, parameters.symbols
    u = tn.solve(tn.PDE(box, advection=glazing(x, y, speed), parameters=parameters), 1 + x, 1e-4)
    points = box.sample(2000, seed=0).numpy()
    for value in (600.0, 1400.0):
        reference = tn.solve(tn.PDE(box, advection=glazing(x, y, value)), 1 + x, 1e-6)(points)
        found = u(np.c_[points, np.full(len(points), value)])
        assert (found - reference).norm() < 1e-4 * reference.norm()


def test_a_rotation_in_space_changes_nothing_of_a_radial_solution():
    """Its source is no harder than the Laplacian's, but every error is carried round."""
    box = tn.Box([(-1, 1)] * 3)
    x, y, z = box.x
    exact = sp.exp(-30 * (x**2 + y**2 + z**2))
    source = -sum(exact.diff(s, 2) for s in box.x)
    u = tn.solve(tn.PDE(box, advection=[300 * y, 300 * (z - x), -300 * y]), source, 1e-4)
    assert true_error(u, lambda p: np.exp(-30 * (p**2).sum(1))) < 1e-4


@pytest.mark.parametrize(
    ("dim", "t_end", "tol"),
    [
        (2, 2.0, 1e-3),
        *(pytest.param(*row, marks=pytest.mark.slow) for row in [(2, 6.3, 1e-3), (3, 2.0, 1e-3)]),
    ],
)
def test_a_hill_is_carried_round(dim, t_end, tol):
    pde, initial, exact = demanding.rotating_hill(dim)
    trajectory = tn.evolve(pde, initial, t_end, tol=tol, method=PATIENT)
    for time in (0.4 * t_end, t_end):
        assert true_error(trajectory.at(time), exact(time)) < tol


def test_a_step_that_is_too_long_for_its_local_solves_is_split(monkeypatch):
    pde, initial, exact = demanding.rotating_hill(2)
    ends, step = [], March.step
    monkeypatch.setattr(March, "step", lambda *given: ends.append(given[2]) or step(*given))
    assert true_error(tn.evolve(pde, initial, 4.0, tol=1e-3).at(4.0), exact(4.0)) < 1e-3
    assert ends[1] < ends[0] == 4.0
