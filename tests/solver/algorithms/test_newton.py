import math

import numpy as np
import pytest
import scipy.stats as stats
import skfem
import sympy as sp
from scipy.integrate import solve_bvp

import tnpde as tn
from benchmarks.catalogue import evolution
from benchmarks.catalogue.references import true_error
from benchmarks.catalogue.uncertain import sampled_error

LINE = tn.Box([(0, 1)])
(x,) = LINE.x


@pytest.mark.parametrize(
    ("exact", "nonlinearity"),
    [
        (sp.sin(2 * sp.pi * x), lambda u: u**2),
        (100 * sp.sin(sp.pi * x), lambda u: u**3),
        (5 * x * (1 - x) + 1, lambda u: 10 * sp.sinh(3 * u)),
        (sp.sin(2 * sp.pi * x), lambda u: 30 * u * abs(u) + x * sp.tanh(u)),
    ],
)
def test_a_manufactured_solution(exact, nonlinearity):
    assert (
        true_error(tn.solve(*evolution.semilinear(exact, LINE, nonlinearity), 1e-8), exact) < 1e-8
    )


@pytest.mark.parametrize(("strength", "branch"), [(1, 0), (3.5, 0), (1, 1)])
def test_bratu_s_branches(strength, branch):
    pde, exact = evolution.bratu(strength, branch)
    assert (
        true_error(tn.solve(pde, 0, 1e-8, guess=16 * x * (1 - x) if branch else None), exact) < 1e-8
    )


def test_past_the_fold_there_is_no_solution():
    with pytest.raises(tn.AccuracyError, match=r"no solution.*0\.87"):
        tn.solve(evolution.bratu(4)[0])


def test_allen_cahn_in_ten_dimensions():
    pde, source, exact = evolution.allen_cahn()
    assert true_error(tn.solve(pde, source), exact) < 1e-6


def test_the_nonlinearity_alone_may_fix_the_constant():
    exact = 2 + sp.cos(sp.pi * x)
    u = tn.solve(
        tn.PDE(LINE, bc=tn.Neumann(), nonlinearity=lambda u: u**3), exact**3 - exact.diff(x, 2)
    )
    assert true_error(u, exact) < 1e-6


def test_with_the_operator_s_other_sign_and_a_parameter():
    parameters = tn.Parameters([stats.uniform(0, 1)])
    exact = sp.sin(sp.pi * x) * (1 + parameters.x[0])
    pde = tn.PDE.from_terms(
        LINE, [(1, {x: 2})], nonlinearity=lambda u: -(u**3), parameters=parameters
    )
    assert true_error(tn.solve(pde, exact.diff(x, 2) - exact**3), exact) < 1e-6


@pytest.mark.parametrize("guess", [None, 1])
def test_on_a_mesh(guess):
    mesh = tn.Mesh(skfem.MeshTri.init_lshaped())
    exact = sp.exp(x) * sp.cos(2 * mesh.x[1])
    u = tn.solve(*evolution.semilinear(exact, mesh, lambda u: u**3), 1e-5, guess=guess)
    assert sampled_error(u, exact, mesh) < 1e-5


def test_a_nonlinearity_must_take_a_symbol():
    with pytest.raises(TypeError, match="SymPy symbol"):
        tn.PDE(LINE, nonlinearity=math.exp)
    with pytest.raises(ValueError, match="nonlinearity"):
        tn.learn(tn.PDE(LINE, nonlinearity=sp.exp), [1])


@pytest.mark.parametrize("size", [15, 50])
def test_the_branch_is_kept_where_the_jacobian_would_change_its_sign(size):
    grid = np.linspace(0, 1, 50)
    positive = solve_bvp(
        lambda _, v: [v[1], size * (v[0] ** 3 - v[0]) - 1],
        lambda low, high: [low[0], high[0]],
        grid,
        [np.sin(np.pi * grid), np.pi * np.cos(np.pi * grid)],
        tol=1e-8,
    )
    u = tn.solve(tn.PDE(LINE, nonlinearity=lambda u: size * (u**3 - u)), 1)
    assert u([[0.5]]).item() == pytest.approx(positive.sol(0.5)[0], rel=1e-5)


def test_a_root_of_a_solution_that_touches_zero():
    exact = sp.sin(sp.pi * x)
    pde = tn.PDE(LINE, nonlinearity=lambda u: u**1.5)
    assert true_error(tn.solve(pde, sp.pi**2 * exact + exact**1.5), exact) < 1e-6


@pytest.mark.parametrize("factor", [lambda u: u, sp.sin], ids=["polynomial", "sine"])
@pytest.mark.parametrize("shape", ["bell", "patch"])
def test_a_narrow_factor_of_the_nonlinearity_is_seen(factor, shape):
    """It acts as a point sink ``mass · N(u)``, whose effect the Green's function gives."""
    line, place, width, mass = tn.Box([(0, 1)]), 0.33, 1e-5, 2.0
    distance = (line.x[0] - place) / width
    sink = {
        "bell": sp.exp(-(distance**2)) / np.pi**0.5,
        "patch": sp.Piecewise((0.5, abs(distance) < 1), (0, True)),
    }[shape] * (mass / width)
    u = tn.solve(tn.PDE(line, nonlinearity=lambda u: sink * factor(u)), 8, tol=1e-4)
    value = green = place * (1 - place)
    for _ in range(100):
        value = green * (4 - mass * float(factor(value)))
    assert u([[place]]).item() == pytest.approx(value, rel=1e-3)
