import numpy as np
import pytest
import scipy.stats as stats
import skfem
import sympy as sp
import torch
from torch.autograd import gradcheck

import tnpde as tn

LINE, SQUARE, CUBE = (tn.Box([(0, 1)] * dim) for dim in (1, 2, 3))
x, y, z = CUBE.x
a, b, c = sp.symbols("a b c")


def start(*numbers):
    return torch.tensor(numbers, dtype=torch.float64, requires_grad=True)


def slopes(value, theta):
    return torch.autograd.grad(value, theta)[0].tolist()


@pytest.mark.parametrize(
    ("pde", "source"),
    [
        (
            tn.PDE(SQUARE, 1 + a * x * y, [b, 0], bc=[tn.Dirichlet(c * y), tn.Robin(a, b)]),
            sp.exp(c * x),
        ),
        (
            tn.PDE(CUBE, [a, b, 1], reaction=c),
            sp.sin(sp.pi * x) * sp.sin(sp.pi * y) * sp.sin(sp.pi * z),
        ),
        (tn.PDE(LINE, a, nonlinearity=lambda u: b * sp.exp(u)), c),
        (tn.PDE(LINE, a + b * x, bc=tn.Neumann()), c * sp.cos(sp.pi * x)),
        (tn.PDE.from_terms(LINE, [(a + b * x, {x: 2})]), c),
    ],
)
def test_gradcheck_through_a_solve(pde, source):
    points = pde.domain.sample(4)

    def readings(theta):
        u = tn.solve(
            pde,
            source,
            1e-6 if pde.box.dim == 2 else 1e-9,
            values=dict(zip((a, b, c), theta, strict=True)),
        )
        return u(points), u.integral(), u.norm(), u.grad(points[:1])

    assert gradcheck(readings, start(0.7, 1.3, 0.5), eps=1e-3, atol=1e-5, rtol=1e-3)


def test_gradients_pass_through_arithmetic_and_statistics():
    parameters, theta = tn.Parameters([stats.uniform(0, 1)]), start(2.0, 3.0)
    u = tn.solve(
        tn.PDE(LINE, a, parameters=parameters), 8 * parameters.x[0], 1e-9, values={a: theta[0]}
    )
    assert slopes(u.mean()([[0.5]]).sum(), theta) == pytest.approx([-0.5 / 4, 0])
    assert slopes(u.variance()([[0.5]]).sum(), theta) == pytest.approx([-2 / 12 / 8, 0])
    assert slopes((theta[1] * u * u - u + 1)([[0.5, 1]]).sum(), theta) == pytest.approx(
        [-6 / 8 + 1 / 4, 1 / 4]
    )
    assert not u.detach().integral().requires_grad


def test_many_readings_at_once_agree_with_one_at_a_time():
    theta, points = start(0.7, 1.3), CUBE.sample(3)
    G = tn.green(tn.PDE(CUBE, [a, 1, 1], [0, b, 0]), 1e-5, values={a: theta[0], b: theta[1]})
    u = G(x * (1 - x) * y * (1 - y) * z * (1 - z))
    each = np.sum([slopes(u(point[None]).sum(), theta) for point in points], axis=0)
    assert slopes(u(points).sum(), theta) == pytest.approx(each, rel=1e-4)


def test_gradients_in_time_of_eigenvalues_and_on_a_mesh():
    theta = start(0.5)
    u = tn.evolve(tn.PDE(LINE, a), sp.sin(sp.pi * x), 1, values={a: theta[0]}).at(0.2)
    assert slopes(u([[0.5]]).sum(), theta) == pytest.approx(
        [-0.2 * np.pi**2 * np.exp(-0.1 * np.pi**2)], rel=1e-4
    )
    values, _ = tn.eigs(tn.PDE(LINE, a**2), 2, values={a: theta[0]})
    assert slopes(values[1], theta) == pytest.approx([4 * np.pi**2], rel=1e-6)
    u = tn.solve(tn.PDE(tn.Mesh(skfem.MeshLine()), a), 8, values={a: theta[0]})
    assert slopes(u([[0.5]]).sum(), theta) == pytest.approx([-4], rel=1e-4)


def test_plain_numbers_bind_without_gradients():
    u = tn.solve(tn.PDE(LINE, a), b, values={a: np.float32(2), b: torch.tensor([16])})
    assert u([[0.5]]).item() == pytest.approx(1) and not u.links


def test_what_would_lose_a_gradient_is_refused():
    theta = start(0.5)
    with pytest.raises(ValueError, match="moves a jump"):
        tn.solve(tn.PDE(LINE), sp.Piecewise((1, x < a), (0, True)), values={a: theta})
    with pytest.raises(ValueError, match="detach"):
        tn.solve(tn.PDE(LINE), tn.solve(tn.PDE(LINE), a, values={a: theta}))
    with pytest.raises(ValueError, match="positive"):
        tn.solve(tn.PDE(LINE, a), 1, values={a: -theta})
    with pytest.raises(ValueError, match="free symbol b"):
        tn.solve(tn.PDE(LINE, a * b), 1, values={a: theta})
    with pytest.raises(TypeError, match="one real number"):
        tn.solve(tn.PDE(LINE, a), 1, values={a: torch.ones(2)})


def slope(read, number):
    theta = torch.tensor(number, dtype=torch.float64, requires_grad=True)
    read({a: theta}).backward()
    return theta.grad.item()


def test_a_term_that_vanishes_at_the_start_still_has_its_gradient():
    wave = 61 * sp.pi

    def read(values):
        return tn.solve(tn.PDE(LINE), 1 + a * sp.sin(wave * x), values=values)([[0.3]])[0]

    assert slope(read, 0.0) == pytest.approx(float(sp.sin(0.3 * wave) / wave**2), rel=1e-5)


def test_a_derivative_with_layers_that_the_solution_lacks():
    def read(values):
        pde = tn.PDE(LINE, 1e-6, reaction=1)
        return tn.solve(pde, x * (1 - x) + 2e-6 + a, values=values)([[0.001]])[0]

    assert slope(read, 0.0) == pytest.approx(1 - np.exp(-1), rel=1e-4)


@pytest.mark.parametrize(("rate", "number"), [(a, 1e-12), (a - 1e4, 1e4), (sp.sin(a), 300.0)])
def test_a_gradient_does_not_depend_on_the_size_of_its_number(rate, number):
    def read(values):
        pde = tn.PDE(LINE, reaction=rate, bc=tn.Neumann())
        return tn.evolve(pde, 1, 1, values=values).at(1).integral()

    exact = float(sp.exp(-rate).diff(a).subs(a, number))
    assert slope(read, number) == pytest.approx(exact, rel=2e-3)


def test_a_tensor_in_place_of_a_field_does_not_lose_its_gradient_quietly():
    with pytest.raises(ValueError, match="values="):
        tn.PDE(LINE, torch.tensor(2.0, requires_grad=True))
