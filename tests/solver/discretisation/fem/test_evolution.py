import numpy as np
import pytest
import scipy.stats as stats
import skfem
import sympy as sp

import tnpde as tn
from benchmarks.catalogue.uncertain import sampled_error

ELL, SQUARE, ROD = map(tn.Mesh, (skfem.MeshTri.init_lshaped(), skfem.MeshTri(), skfem.MeshLine()))
(x, y), t = ELL.x, tn.t


@pytest.mark.parametrize(("a", "term"), [(1, None), (1 + t * x**2, None), (1, lambda u: u**3 - u)])
def test_moving_data_on_an_l_shape(a, term):
    exact = sp.sin(x + 2 * y + 3 * t) + 2
    source = exact.diff(t) - sum((a * exact.diff(s)).diff(s) for s in (x, y))
    pde = tn.PDE(ELL, a, bc=tn.Dirichlet(exact), nonlinearity=term)
    trajectory = tn.evolve(pde, exact, 0.5, source + (term(exact) if term else 0), 1e-4)
    for time in (0.5, 0.123, 0):
        u = trajectory.at(time)
        assert sampled_error(u, exact.subs(t, time), ELL) < u.error_estimate <= 1e-4


def cooling(z, time):
    waves = (k * sp.pi for k in range(1, 80, 2))
    return sum(4 / k * sp.sin(k * z) * sp.exp(-(k**2) * time) for k in waves)


def test_a_start_that_disagrees_with_the_boundary():
    u = tn.evolve(tn.PDE(SQUARE), 1, 0.01, tol=1e-5).at(0.01)
    assert sampled_error(u, cooling(x, 0.01) * cooling(y, 0.01), SQUARE) < 1e-5


def test_early_times_are_served_after_the_solution_has_vanished():
    trajectory = tn.evolve(tn.PDE(ROD), 1, 200)
    assert sampled_error(trajectory.at(0.5), cooling(x, 0.5), ROD) < 1e-6
    with pytest.raises(tn.AccuracyError, match="decayed"):
        trajectory.at(200)


@pytest.mark.parametrize(
    ("source", "gain"),
    [(sp.Heaviside(t - 0.3), 0.7), (1e4 * sp.exp(-1e8 * (t - 0.37) ** 2), np.pi**0.5)],
)
def test_a_switch_and_a_short_pulse(source, gain):
    u = tn.evolve(tn.PDE(ROD, bc=tn.Neumann()), 1, 1, source).at(1)
    assert u([[0.4]]).item() == pytest.approx(1 + gain, rel=1e-6)


def test_a_blow_up_names_its_time():
    with pytest.raises(tn.AccuracyError, match=r"blows up near t=(1|0\.999)") as caught:
        tn.evolve(tn.PDE(ROD, bc=tn.Neumann(), nonlinearity=lambda u: -(u**2)), 1, 2)
    assert caught.value.best.at(0.9)([[0.4]]).item() == pytest.approx(10, rel=1e-6)


def test_a_saved_trajectory_gives_the_same_values(tmp_path):
    trajectory = tn.evolve(tn.PDE(ROD), x, 1, sp.sin(t))
    tn.save(trajectory, tmp_path / "rod")
    assert tn.load(tmp_path / "rod").at(0.4)([[0.3]]) == trajectory.at(0.4)([[0.3]])


def test_random_parameters_and_their_statistics():
    parameters = tn.Parameters([stats.uniform(0.5, 1), stats.norm(), stats.beta(2, 3)])
    a, b, c = parameters.symbols
    pde = tn.PDE(ROD, a, bc=tn.Dirichlet(c), parameters=parameters)
    u = tn.evolve(pde, c + (2 + b) * sp.sin(sp.pi * x), 1, tol=1e-4).at(0.1)
    exact = c + (2 + b) * sp.sin(sp.pi * x) * sp.exp(-a * sp.pi**2 / 10)
    assert sampled_error(u, exact, ROD, parameters) < 1e-4
    rate = np.pi**2 / 10
    first, second = ((np.exp(-k / 2) - np.exp(-3 * k / 2)) / k for k in (rate, 2 * rate))
    variance = 0.04 + 5 * second - 4 * first**2
    assert u.mean()([[0.5]]).item() == pytest.approx(0.4 + 2 * first, rel=1e-4)
    assert u.variance()([[0.5]]).item() == pytest.approx(variance, rel=1e-3)
    parts = np.array([4 * (second - first**2), first**2, 0.04]) / variance
    assert u.sobol([[0.5]]).first[0].numpy() == pytest.approx(parts, abs=1e-3)


@pytest.mark.parametrize("case", ["kink", "rare", "switch", "product", "nonlinear"])
def test_parameters_that_enter_in_other_ways(case):
    parameters = tn.Parameters([stats.uniform(-1, 2)] * 2)
    a, b = parameters.symbols
    rare = sp.Piecewise((30, a > 0.99), (0, True))
    source, term, exact = {
        "kink": (abs(a - 0.3) + b, None, 1 + abs(a - 0.3) + b),
        "rare": (rare, None, 1 + rare),
        "switch": (sp.Heaviside(t - (a + 2) / 4), None, (6 - a) / 4),
        "product": (a * b, None, 1 + a * b),
        "nonlinear": (0, lambda u: (2 + a) * u**2, 1 / (3 + a)),
    }[case]
    pde = tn.PDE(ROD, bc=tn.Neumann(), nonlinearity=term, parameters=parameters)
    u = tn.evolve(pde, 1, 1, source, 1e-4).at(1)
    assert sampled_error(u, exact, ROD, parameters) < 1e-4


def test_a_random_plate_in_time():
    parameters = tn.Parameters([stats.lognorm(0.3)])
    (a,), mode = parameters.symbols, sp.sin(sp.pi * x) * sp.sin(sp.pi * y)
    u = tn.evolve(tn.PDE(SQUARE, a, parameters=parameters), mode, 0.1, tol=1e-3).at(0.1)
    assert sampled_error(u, mode * sp.exp(-a * sp.pi**2 / 5), SQUARE, parameters) < 1e-3
