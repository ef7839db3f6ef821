"""Tangents and adjoints on meshes, against closed forms and differences."""

import numpy as np
import pytest
import scipy.stats as stats
import skfem
import sympy as sp
import torch

import tnpde as tn

SIDES = {"left": lambda p: p[0] == 0, "right": lambda p: p[0] == 1}
ROD = tn.Mesh(skfem.MeshLine().with_boundaries(SIDES))
PLATE = tn.Mesh(skfem.MeshTri.init_tensor([0, 1, 2], [0, 1]).with_defaults())
(x, y), t, (a, b, c) = PLATE.x, tn.t, sp.symbols("a b c")


def start(*numbers):
    return torch.tensor(numbers, dtype=torch.float64, requires_grad=True)


def slopes(value, theta):
    return torch.autograd.grad(value.sum(), theta, retain_graph=True)[0].numpy()


def readings(u):
    point = [[0.3] * u.box.dim]
    scalars = torch.stack([u.integral(), u.norm(), (u * u).integral()])
    return torch.cat([u(point), u.grad(point)[0], scalars])


@pytest.mark.parametrize("term", [None, lambda u: c * u**3])
def test_every_kind_of_datum(term):
    bc = {"left": tn.Dirichlet(a * b), "right": tn.Robin(b, c**2)}
    pde = tn.PDE(ROD, a + x * b, [c], a * x, bc, nonlinearity=term)

    def read(theta):
        return readings(
            tn.solve(pde, sp.sin(c * x), 1e-9, values=dict(zip((a, b, c), theta, strict=True)))
        )

    assert torch.autograd.gradcheck(read, start(0.7, 1.3, 0.9), eps=1e-4, atol=1e-6, rtol=1e-5)


def test_an_insulated_plate_with_a_drift():
    exact = sp.cos(sp.pi * x) * sp.cos(sp.pi * y)
    source = b * (2 * sp.pi**2 * a * exact + exact.diff(x))
    theta = start(0.7, 1.3)
    u = tn.solve(
        tn.PDE(PLATE, a, [1, 0], bc=tn.Neumann()), source, 1e-4, values={a: theta[0], b: theta[1]}
    )
    assert slopes(u([[1 / 3, 0]]), theta) == pytest.approx([0, 0.5], abs=1e-3)
    assert slopes(u.grad([[0.5, 0]])[0, 0], theta) == pytest.approx([0, -np.pi], abs=2e-2)


def test_a_term_that_vanishes_at_the_present_numbers():
    theta = start(0.0)
    u = tn.solve(tn.PDE(ROD), 1 + a * sp.sin(200 * sp.pi * x), values={a: theta[0]})
    assert slopes(u([[0.0025]]), theta) == pytest.approx([(200 * np.pi) ** -2], rel=1e-3)
    u = tn.solve(tn.PDE(ROD), 1 + a * sp.exp(-1e8 * (x - 0.5) ** 2), values={a: theta[0]})
    assert slopes(u([[0.25]]), theta) == pytest.approx([np.pi**0.5 * 1e-4 / 8], rel=1e-4)


def test_with_parameters():
    parameters, theta = tn.Parameters([stats.uniform(1, 1)]), start(0.5)
    pde = tn.PDE(ROD, a + parameters.x[0], parameters=parameters)
    u = tn.solve(pde, 8, 1e-5, values={a: theta[0]})
    assert slopes(u.mean()([[0.5]]), theta) == pytest.approx([1 / 2.5 - 1 / 1.5], rel=1e-4)


def test_eigenpairs():
    pde = tn.PDE(ROD, 1 + a * x, reaction=b * x**2, bc={"left": tn.Robin(a, 0)})

    def read(theta):
        values, functions = tn.eigs(pde, 2, 1e-8, values={a: theta[0], b: theta[1]})
        return torch.cat([values, functions[0]([[0.3]]), functions[1]([[0.3]]) ** 2])

    assert torch.autograd.gradcheck(read, start(0.7, 1.3), eps=1e-4, atol=1e-5, rtol=1e-5)
    theta = start(0.5)
    values, (u,) = tn.eigs(tn.PDE(PLATE, a), 1, 1e-4, values={a: theta[0]})
    assert slopes(values, theta) == pytest.approx([1.25 * np.pi**2], rel=1e-5)
    assert slopes(u([[1, 0.5]]), theta) == pytest.approx([0], abs=1e-3)


@pytest.mark.parametrize("term", [None, lambda u: c * u**3])
def test_in_time(term):
    bc = {"left": tn.Dirichlet(a * (1 + b * t)), "right": tn.Robin(b, c * t)}
    pde = tn.PDE(ROD, a + x * t * int(term is not None), [c], bc=bc, nonlinearity=term)

    def read(theta):
        values = dict(zip((a, b, c), theta, strict=True))
        return readings(tn.evolve(pde, a + b * x, 0.5, sp.sin(c * t), 1e-6, values=values).at(0.5))

    theta, step = start(0.7, 1.3, 0.9), 1e-2 * torch.tensor([0.5, -0.3, 0.8], dtype=torch.float64)
    difference = (read(theta.detach() + step) - read(theta.detach() - step)) / 2
    found = [slopes(value, theta) @ step.numpy() for value in read(theta)]
    assert found == pytest.approx(difference.numpy(), rel=1e-3, abs=1e-6)


def test_in_time_with_parameters():
    parameters, theta = tn.Parameters([stats.uniform()]), start(0.5)
    pde = tn.PDE(ROD, reaction=a * parameters.x[0], bc=tn.Neumann(), parameters=parameters)
    u = tn.evolve(pde, 1, 1, tol=1e-4, values={a: theta[0]}).at(1)
    exact = ((1 - sp.exp(-a)) / a).diff(a).subs(a, 0.5)
    assert slopes(u.mean()([[0.5]]), theta) == pytest.approx([float(exact)], rel=1e-3)


def test_a_negative_operator_that_is_not_in_divergence_form():
    pde = tn.PDE.from_terms(ROD, [(a + x, {x: 2})], nonlinearity=lambda u: -a * u**3)

    def read(theta):
        return tn.solve(pde, 9 * a, 1e-9, values={a: theta[0]})([[0.3]])

    assert torch.autograd.gradcheck(read, start(1.0), eps=1e-4, atol=1e-6)
