"""A file that release 0.2.0 wrote, with every kind of object and what that release read off it."""

from pathlib import Path

import numpy as np
import pytest
import scipy.stats as stats
import sympy as sp
import torch

import tnpde as tn

FILE = Path(__file__).with_name("version-1-all-kinds.tnpde")
SQUARE = tn.Box([(0, 1)] * 2)
x, y = SQUARE.x
y0, y1 = tn.Parameters([stats.norm()] * 2).symbols
WAVE, RIPPLE = sp.sin(sp.pi * x), sp.sin(2 * sp.pi * x)
PLAID = RIPPLE * sp.sin(sp.pi * y)

FUNCTIONS = (
    *("sum of products", "train", "float32", "periodic", "neural", "nonlinear", "eigenfunction"),
    *("random", "mean", "variance", "integrated", "fitted", "fitted by descent", "tetrahedra"),
    *("mesh", "mesh sum", "mesh product", "random mesh", "mesh mean", "mesh variance"),
)
MODELS = ("PINN", "MODNet", "DecGreenNet", "DecGreenNetNL", "DecGreenNetTT", "float32")
DESCENTS = (
    "least squares",
    *(f"{rule} steps" for rule in ("constant", "decreasing", "mixed", "adaptive")),
)


def diffusing(diffusion, u):
    return -(diffusion * u.diff(x)).diff(x)


# For each Green's function, a solution that it has not seen, and its operator.
GREENS = {
    "variable": (WAVE, lambda u: diffusing(1 + x, u) + u.diff(x) + 2 * u),
    "periodic": (sp.cos(4 * sp.pi * x) * y * (1 - y), lambda u: diffusing(1, u) - u.diff(y, 2)),
    "terms": (PLAID, lambda u: -(1 + x) * u.diff(x, 2) - 2 * u.diff(y, 2)),
    "stored field": (RIPPLE, lambda u: diffusing(2 + x, u)),
    "nonlinear": (2 * RIPPLE, lambda u: diffusing(1, u) + u**3),
    "random": (y0 * RIPPLE, lambda u: diffusing(1 + y1, u)),
    "neural": (RIPPLE, lambda u: diffusing(1, u)),
    "learned": (WAVE - 3 * RIPPLE, lambda u: diffusing(1, u)),
    "mesh": (WAVE * sp.cos(sp.pi * y), lambda u: diffusing(1, u) - u.diff(y, 2)),
    **dict.fromkeys(("random mesh", *DESCENTS), (RIPPLE / y0, lambda u: diffusing(y0, u))),
}


def put(time):
    """At the origin, the heat flow of ``max(1 - exp((x + y) / 2), 0)`` with diffusion 0.02."""
    deviation = np.sqrt(0.02 * time)
    return 0.5 - np.exp(deviation**2 / 2) * stats.norm.cdf(-deviation)


# For each trajectory, its value at the centre at the time 0.07 or 0.9, and the error allowed.
TRAJECTORIES = {
    "heat kernel": (0.07, [0.5], np.exp(-0.07 * np.pi**2), 1e-4),
    "steps": (0.07, [0.5], np.exp(-(0.07 + 0.07**2 / 2) * np.pi**2), 1e-4),
    "nonlinear": (0.07, [0.5], 1 / 1.07, 1e-4),
    "mesh": (0.07, [0.5], np.exp(-0.07 * np.pi**2), 1e-3),
    "rough": (0.9, [0, 0], put(0.9), 1e-3),
}


@pytest.fixture(scope="module")
def saved():
    return tn.load(FILE)


def same(found, stored):
    """To rounding error, since another BLAS may sum in another order."""
    digits = 1e-13 if stored.dtype == torch.float64 else 1e-6
    torch.testing.assert_close(found, stored, rtol=0, atol=digits * stored.abs().max().item())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_reads_as_it_did(saved, name):
    entry = saved["functions"][name]
    u, points = entry["function"], entry["points"]
    same(u(points), entry["values"])
    same(u.grad(points), entry["gradient"])
    same(u.norm(), entry["norm"])
    assert u.integral().item() == pytest.approx(entry["integral"].item(), rel=1e-13, abs=1e-15)
    assert u.error_estimate == entry["error_estimate"]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_reads_as_it_did(saved, name):
    entry = saved["models"][name]
    same(entry["model"](entry["points"], x), entry["values"])


def test_histories_and_checkpoints_read_as_they_did(saved):
    for history, attributes in saved["histories"].values():
        np.testing.assert_equal({name: getattr(history, name) for name in attributes}, attributes)
    progress, loss = saved["checkpoint"]
    assert progress.history.loss == loss


@pytest.mark.parametrize("name", GREENS)
def test_a_green_s_function_solves_a_new_source(saved, name):
    green, (exact, operator) = saved["greens"][name], GREENS[name]
    u = green(operator(exact))
    points = u.box.sample(500)
    values = torch.from_numpy(sp.lambdify(u.box.x, exact)(*points.numpy().T))
    assert (u(points) - values).norm() < green.tol * values.norm()


def test_a_pde_is_solved(saved):
    same_pde = tn.PDE(SQUARE, [[2, 0.5], [0.5, 1]], bc=[tn.Dirichlet(y), tn.Neumann(1)])
    u, v = (tn.solve(pde, x, 1e-2) for pde in (saved["pde"], same_pde))
    assert (u - v).norm() < 1e-10 * v.norm()


@pytest.mark.parametrize("name", TRAJECTORIES)
def test_a_trajectory_reads_as_it_did_and_serves_a_new_time(saved, name):
    entry, (time, point, exact, error) = saved["trajectories"][name], TRAJECTORIES[name]
    path = entry["trajectory"]
    # It solves again for a time, so the old values hold only to its tolerance.
    difference = path.at(entry["time"])(entry["points"]) - entry["values"]
    assert difference.norm() < path.tol * entry["values"].norm()
    assert path.at(time)([point]).item() == pytest.approx(exact, abs=error)
