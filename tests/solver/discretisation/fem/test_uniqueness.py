"""Problems on which two levels could agree on a wrong solution, or on one of many."""

import numpy as np
import pytest
import scipy.stats as stats
import skfem
import sympy as sp
from scipy.integrate import quad

import tnpde as tn

ROD = tn.Mesh(skfem.MeshLine(np.linspace(0, 1, 11)))
PLATE = tn.Mesh(skfem.MeshTri.init_symmetric().refined(2).with_defaults())
x, y = PLATE.x
ENDS = {"left": tn.Dirichlet(0), "right": tn.Dirichlet(1)}


def island(contrast):
    return sp.Piecewise((contrast, (x > 0.2) & (x < 0.5)), (1, True))


@pytest.mark.parametrize("contrast", [1e12, 1e16])
@pytest.mark.parametrize(("mesh", "bc"), [(ROD, tn.Dirichlet(x)), (PLATE, ENDS)])
def test_an_island_of_high_contrast(mesh, bc, contrast):
    u = tn.solve(tn.PDE(mesh, island(contrast), bc=bc), 0, 1e-6)
    assert u([[0.4] * mesh.dim]).item() == pytest.approx(2 / 7, rel=1e-6)


def test_a_well_between_barriers():
    potential = x / 5 - sp.cos(4 * sp.pi * x) / 2
    u = tn.solve(tn.PDE(ROD, sp.exp(-potential / 0.03), bc=tn.Dirichlet(x)), 0, 1e-4)
    resistance = sp.lambdify(x, sp.exp(potential / 0.03))
    exact = quad(resistance, 0, 0.4)[0] / quad(resistance, 0, 1)[0]
    assert u([[0.4]]).item() == pytest.approx(exact, abs=1e-4)


def test_a_contrast_past_float64_is_named():
    with pytest.raises(tn.AccuracyError, match="contrast"):
        tn.solve(tn.PDE(ROD, island(1e60), bc=tn.Dirichlet(x)), 0)


def test_an_island_in_time_and_its_eigenvalues():
    u = tn.evolve(tn.PDE(ROD, island(1e14), bc=tn.Dirichlet(x)), 0, 5, tol=1e-4).at(5)
    assert u([[0.4]]).item() == pytest.approx(2 / 7, rel=1e-4)
    (value,), _ = tn.eigs(tn.PDE(ROD, island(1e14)), 1)
    k = value.item() ** 0.5  # the island is a mass between two strings
    assert 1 / np.tan(0.2 * k) + 1 / np.tan(0.5 * k) == pytest.approx(0.3 * k, rel=1e-8)


def test_eigenvalues_behind_a_barrier():
    wall = sp.Piecewise((1e-12, abs(x - 0.5) < 0.05), (1, True))
    values, _ = tn.eigs(tn.PDE(ROD, wall, bc=tn.Neumann()), 2, 1e-4)
    k = (values[1].item() / 1e-12) ** 0.5
    assert 0.45 * k * np.tan(0.05 * k) == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize("tol", [pytest.param(1e-2, marks=pytest.mark.slow), 1e-6])
def test_an_unexcited_resonance(tol):
    with pytest.raises(tn.AccuracyError, match="resonance"):
        tn.solve(tn.PDE(PLATE, reaction=-5 * sp.pi**2), 1, tol)


def test_an_indefinite_problem_near_a_resonance_is_solved():
    exact = sp.sin(sp.pi * x) * sp.sin(sp.pi * y)
    u = tn.solve(tn.PDE(PLATE, reaction=-49.3), (2 * sp.pi**2 - 49.3) * exact, 1e-4)
    assert u([[0.5, 0.5]]).item() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("tol", [1e-2, 1e-6])
def test_a_drift_with_a_turning_point(tol):
    with pytest.raises(tn.AccuracyError, match="drift leads away"):
        tn.solve(tn.PDE(ROD, 0.002, [x - 0.45], bc=tn.Dirichlet(x)), 0, tol)


def test_a_stationary_density():
    pde = tn.PDE(ROD, 1, [x * (1 - x)], 1 - 2 * x, tn.Neumann())
    with pytest.raises(tn.AccuracyError, match="stationary density"):
        tn.solve(pde, 0)


@pytest.mark.parametrize(("mesh", "low", "width"), [(ROD, 5, 10), (ROD, 0, 9.88), (PLATE, 30, 25)])
def test_a_resonance_within_the_range_of_a_parameter(mesh, low, width):
    parameters = tn.Parameters([stats.uniform(low, width)])
    with pytest.raises(tn.AccuracyError, match="passes through a resonance"):
        tn.solve(tn.PDE(mesh, reaction=-parameters.x[0], parameters=parameters), 1, 1e-2)


def test_a_range_between_two_resonances():
    parameters = tn.Parameters([stats.uniform(15, 15)])
    u = tn.solve(tn.PDE(ROD, reaction=-parameters.x[0], parameters=parameters), 1, 1e-5)
    assert u([[0.5, 25]]).item() == pytest.approx((1 / np.cos(2.5) - 1) / 25, rel=1e-3)
