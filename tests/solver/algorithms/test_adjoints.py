"""Derivatives in time and of eigenpairs on a box, against closed forms and finite differences."""

import numpy as np
import pytest
import sympy as sp
import torch
from torch.autograd import gradcheck

import tnpde as tn
from tnpde.core.linalg import amen

LINE, SQUARE = tn.Box([(0, 1)]), tn.Box([(0, 1), (0, 1.3)])
(x, y), t = SQUARE.x, tn.t
a, b, c = SYMBOLS = sp.symbols("a b c")


def start(*numbers):
    return torch.tensor(numbers, dtype=torch.float64, requires_grad=True)


def values(theta):
    return dict(zip(SYMBOLS, theta, strict=False))


@pytest.mark.parametrize(
    ("pde", "initial", "source"),
    [
        (tn.PDE(LINE, a, reaction=b * x), sp.sin(sp.pi * x) * sp.exp(c * x), 0),
        (tn.PDE(LINE, a + t, [b], bc=(tn.Dirichlet(c * t), tn.Robin(a, b))), 0, sp.cos(c * t)),
        (
            tn.PDE(LINE, a, bc=tn.Neumann(), nonlinearity=lambda u: b * u**2),
            1 + c * sp.cos(sp.pi * x),
            0,
        ),
    ],
    ids=["heat kernel", "moving data", "nonlinear"],
)
def test_gradcheck_in_time(pde, initial, source):
    def readings(theta):
        u = tn.evolve(pde, initial, 0.3, source, 1e-6, values=values(theta)).at(0.2)
        return u([[0.4]]), u.norm()

    assert gradcheck(readings, start(0.7, 1.3, 0.5), eps=1e-3, atol=1e-5, rtol=1e-4)


def test_the_adjoint_through_many_steps_and_its_tangent():
    theta = start(2.0, 3.0)
    pde = tn.PDE(LINE, a * (1 + t))
    u = tn.evolve(pde, b * sp.sin(sp.pi * x), 1, values=values(theta)).at(1)
    value = 3 * np.exp(-3 * np.pi**2)
    exact = np.array([-1.5 * np.pi**2 * value, value / 3])
    for reading, factor in ((u([[0.5]])[0], 1), ((u * u)([[0.5]])[0], 2 * value)):
        assert torch.autograd.grad(reading, theta)[0].numpy() == pytest.approx(
            factor * exact, rel=1e-5, abs=0
        )


def test_an_adjoint_costs_the_same_solves_for_any_number_of_symbols(monkeypatch):
    def solves(count):
        symbols, theta, calls = sp.symbols(f"k:{count}"), start(*[1.0] * count), []
        source = sp.Add(*(k * (1 + j * x / count) for j, k in enumerate(symbols))) * t
        u = tn.evolve(
            tn.PDE(LINE), 0, 0.1, source, 1e-3, values=dict(zip(symbols, theta, strict=True))
        )
        reading, solve = u.at(0.1).integral(), amen.solve
        with monkeypatch.context() as patch:
            patch.setattr(amen, "solve", lambda *args: calls.append(1) or solve(*args))
            reading.backward()
        assert theta.grad.sum().item() == pytest.approx(reading.item(), rel=1e-3)
        return len(calls)

    assert solves(12) <= solves(2) + 2 < 12


@pytest.mark.parametrize(
    "pde",
    [
        tn.PDE(LINE, 1 + a * x, reaction=9 * b * x, bc=(tn.Dirichlet(), tn.Robin(c))),
        tn.PDE(SQUARE, [a, 1], reaction=9 * b * x * y + c),
    ],
    ids=["separable", "coupled"],
)
def test_gradcheck_of_eigenpairs(pde):
    point = pde.domain.sample(1, seed=3)

    def readings(theta):
        eigenvalues, functions = tn.eigs(pde, 2, 1e-7, values=values(theta))
        return eigenvalues, functions[0](point), functions[1](point) ** 2

    assert gradcheck(readings, start(0.9, 1.3, 0.5), eps=1e-3, atol=1e-5, rtol=1e-4)


def test_a_repeated_eigenvalue_has_the_mean_slope_and_its_function_none():
    theta = start(1.0)
    eigenvalues, functions = tn.eigs(tn.PDE(tn.Box([(0, 1)] * 2), [a, 1]), 2, values=values(theta))
    assert torch.autograd.grad(eigenvalues[1], theta)[0].item() == pytest.approx(2.5 * np.pi**2)
    with pytest.raises(ValueError, match="repeated"):
        functions[1]([[0.3, 0.3]]).sum().backward()


class Forwarding:
    def prepare(self, pde, tol, device, seed):
        solver = tn.Galerkin().prepare(pde, tol, device, seed)
        return lambda source, report: solver(source, report)


@pytest.mark.parametrize("method", [Forwarding(), tn.Galerkin(tn.Neural())], ids=["own", "neural"])
def test_other_methods_have_gradients(method):
    theta = start(2.0)
    u = tn.solve(tn.PDE(LINE, a), 8, 1e-5, values=values(theta), method=method)
    assert torch.autograd.grad(u([[0.5]])[0], theta)[0].item() == pytest.approx(-1 / 4, rel=1e-4)


def test_a_method_that_takes_no_guess_does_not_drop_it():
    bratu, guess = tn.PDE(LINE, nonlinearity=lambda u: -sp.exp(u)), 16 * x * (1 - x)
    with pytest.raises(ValueError, match="takes no guess"):
        tn.solve(bratu, guess=guess, method=Forwarding())
    assert tn.solve(bratu, guess=guess)([[0.5]]).item() == pytest.approx(4.0915, abs=1e-4)


def test_rough_data_have_gradients():
    theta = start(2.0)
    u = tn.solve(tn.PDE(SQUARE, a), b * abs(x - y), 1e-3, values={a: theta[0], b: 3})
    assert torch.autograd.grad(u.integral(), theta)[0].item() == pytest.approx(
        -u.integral().item() / 2, rel=1e-2
    )


def test_a_gradient_in_a_time_or_a_length_is_refused_and_not_dropped():
    number, line = torch.tensor(0.5, requires_grad=True), tn.Box([(0, 1)])
    trajectory = tn.evolve(tn.PDE(line), 1, 1, tol=1e-3)
    for call in (
        trajectory.at,
        lambda a: tn.evolve(tn.PDE(line), 1, a),
        lambda a: tn.Box([(0, a)]),
    ):
        with pytest.raises(ValueError, match="wants gradients"):
            call(number)
        call(number.detach())
