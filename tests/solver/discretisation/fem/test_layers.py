"""Data that lie between the nodes of the first mesh."""

import numpy as np
import pytest
import scipy.stats as stats
import skfem
import sympy as sp
import torch

import tnpde as tn
from benchmarks.catalogue.uncertain import sampled_error

SIDES = {"left": lambda p: p[0] == 0, "right": lambda p: p[0] == 1}
ROD = tn.Mesh(skfem.MeshLine(np.linspace(0, 1, 11)).with_boundaries(SIDES))
PLATE, CUBE = (tn.Mesh(kind().refined().with_defaults()) for kind in (skfem.MeshTri, skfem.MeshTet))
(x, y), t = PLATE.x, tn.t
DRIVEN = {"left": tn.Dirichlet(0), "right": tn.Neumann(1)}
W = 1e-4
LAYERS = {  # of integral one
    "tanh": 500 * (sp.tanh((x - 0.3) / W) - sp.tanh((x - 0.301) / W)),
    "ridge": sp.exp(-(((x - 0.3) / W) ** 2)) / W / sp.sqrt(sp.pi),
    "expanded": sp.exp(-1e6 * (x**2 - 0.6 * x + 0.09)) * 1e3 / sp.sqrt(sp.pi),
    "cusp": sp.exp(-abs(x - 0.37) / W) / (2 * W),
    "wall": sp.exp((x - 1) / W) / W,
    "growth": 2000 * sp.exp(2000 * x) / (sp.exp(2000) - 1),
    "cap": 750 * sp.Max(0, 1 - 1e6 * (x - 0.33) ** 2),
    "lorentz": 1e-6 / sp.pi / (1e-12 + (x - 0.3) ** 2),
}


def total(mesh, source, tol):
    """The integral of a source, as an insulated solution with a unit reaction has it."""
    return tn.solve(tn.PDE(mesh, reaction=1, bc=tn.Neumann()), source, tol).integral().item()


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("mesh", "tol"), [(ROD, 1e-5), (PLATE, 1e-3)])
def test_a_thin_source(mesh, tol, name):
    assert total(mesh, 1 + LAYERS[name], tol) == pytest.approx(2, rel=tol)


@pytest.mark.slow
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_a_sheet_a_wire_and_a_peak_in_a_cube(axes):
    source = sp.prod(1e3 * sp.exp(-1e6 * (z - 0.37) ** 2) / np.pi**0.5 for z in CUBE.x[:axes])
    assert total(CUBE, 1 + source, 1e-2) == pytest.approx(2, rel=1e-2)


def test_a_thin_ring():
    radius = sp.sqrt((x - 0.5) ** 2 + (y - 0.45) ** 2)
    ring = LAYERS["ridge"].subs(x, radius)
    assert total(PLATE, 1 + ring, 1e-3) == pytest.approx(1 + 0.6 * np.pi, rel=1e-3)


@pytest.mark.parametrize("mesh", [ROD, PLATE])
def test_a_thin_smooth_wall(mesh):
    u = tn.solve(tn.PDE(mesh, 1 / (1 + LAYERS["ridge"]), bc=DRIVEN), 0, 1e-3)
    assert u([[1.0] * mesh.dim]).item() == pytest.approx(2, rel=2e-3)


@pytest.mark.parametrize("mesh", [ROD, PLATE])
def test_a_diffusion_that_nearly_vanishes(mesh):
    u = tn.solve(tn.PDE(mesh, x + 1e-6, bc=DRIVEN), 0, 1e-2)
    assert sampled_error(u, sp.log(1 + 1e6 * x), mesh) < 1e-2


def test_a_narrow_flux_and_a_narrow_initial_value():
    inlet = {"left": tn.Neumann(LAYERS["ridge"].subs(x, y))}
    u = tn.solve(tn.PDE(PLATE, reaction=1, bc=inlet), 1, 1e-3)
    assert u.integral().item() == pytest.approx(2, rel=1e-3)
    u = tn.evolve(tn.PDE(ROD, bc=tn.Neumann()), 1 + LAYERS["tanh"], 1, tol=1e-4).at(1)
    assert u.integral().item() == pytest.approx(2, rel=1e-4)


def test_a_thin_source_beside_a_nonlinearity():
    pde = tn.PDE(ROD, bc=tn.Neumann(), nonlinearity=lambda u: u + u**3 / 1e9)
    assert tn.solve(pde, 1 + LAYERS["ridge"], 1e-4).integral().item() == pytest.approx(2, rel=1e-4)


@pytest.mark.parametrize(("mesh", "width"), [(ROD, 1e-4), (PLATE, 3e-3)])
def test_a_peak_of_a_callable(mesh, width):
    def source(points):
        peak = torch.exp(-((points - 0.33) ** 2).sum(1) / width**2)
        return 1 + peak / (width * np.pi**0.5) ** mesh.dim

    assert total(mesh, source, 1e-3) == pytest.approx(2, rel=1e-3)


def heater(points):
    return 1000.0 * (
        abs(points - points.new_tensor([0.45, 0.33])) < points.new_tensor([0.05, 0.01])
    ).all(1)


@pytest.mark.parametrize(
    ("mesh", "source", "gain"),
    [
        (
            PLATE,
            sp.Piecewise(
                (1000, (abs(x - 0.45) < 0.05) & (abs(y - 0.5) < 0.1) & (t > 0.32) & (t < 0.34)),
                (0, True),
            ),
            0.4,
        ),
        (ROD, 1e6 * sp.exp(-1e6 * ((x - 0.33) ** 2 + (t - 0.61) ** 2)), np.pi),
        (ROD, heater, 2),
        (ROD, sp.Piecewise((1000, (sp.Mod(t + 0.05, 0.2) < 0.002) & (x < 0.1)), (0, True)), 1),
    ],
)
def test_a_source_that_is_local_in_space_and_time(mesh, source, gain):
    u = tn.evolve(tn.PDE(mesh, 0.1, bc=tn.Neumann()), 1, 1, source, 1e-3).at(1)
    assert u.integral().item() == pytest.approx(1 + gain, rel=1e-3)


def test_a_source_at_rare_parameters():
    parameters = tn.Parameters([stats.uniform()] * 2)
    a, b = parameters.symbols
    rare = sp.Piecewise((400, (a > 0.97) & (b > 0.97)), (0, True))
    exact = x * (1 - x) / 2 + rare * sp.sin(2 * sp.pi * x) / (4 * sp.pi**2)
    u = tn.solve(tn.PDE(ROD, parameters=parameters), -exact.diff(x, 2), 1e-3)
    assert u([[0.25, 0.99, 0.99]]).item() == pytest.approx(3 / 32 + 100 / np.pi**2, rel=1e-2)


@pytest.mark.parametrize("name", ["ridge", "wall"])
def test_a_thin_source_in_small_units(name):
    assert total(ROD, 1e-13 + 1e-13 * LAYERS[name], 1e-4) == pytest.approx(2e-13, rel=1e-4, abs=0)
