import pytest
import sympy as sp
import torch

import tnpde as tn

LINE, SQUARE = tn.Box([(0, 1)]), tn.Box([(0, 1)] * 2)
(x, y), k = SQUARE.x, sp.Symbol("k")


def tensor():
    return torch.tensor(0.3, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize(
    "source",
    [
        (x - k) / abs(x - k),
        sp.Mod(x + k, 1),
        sp.frac(3 * x * k + y),
        sp.sqrt((x - k) ** 2) / (x - k),
        sp.atan(1 / (x - k)),
        sp.atan2(y - k, x - 0.5),
        sp.acot(x - k),
        sp.sqrt(abs(x - k)),
        sp.log(abs(x - k)),
        sp.atan(sp.tan(4 * x + k)),
        1 / (1 + sp.exp(1 / (x - k))),
        sp.tanh(1 / ((x - k) ** 2 + (y - 0.5) ** 2 - 1e-4)),
        (x - k) / abs(x - k) * sp.Piecewise((1, abs(y - 0.4) < 1e-4), (0, True)),
    ],
)
def test_a_symbol_that_moves_a_jump_is_refused(source):
    with pytest.raises(ValueError, match="moves a jump"):
        tn.solve(tn.PDE(SQUARE), source, values={k: tensor()})


def test_jumps_in_time_and_in_the_nonlinearity_are_refused():
    for source in (sp.Heaviside(tn.t - k), (tn.t - 5 * k) / abs(tn.t - 5 * k)):
        with pytest.raises(ValueError, match="moves a jump"):
            tn.evolve(tn.PDE(LINE), 0, 2, source, values={k: tensor()})
    for term in (lambda u: u * sp.sign(x - k), lambda u: sp.Heaviside(u - 0.01)):
        with pytest.raises(ValueError, match="moves a jump of the nonlinearity"):
            tn.solve(tn.PDE(LINE, nonlinearity=term), k, values={k: tensor()})


@pytest.mark.parametrize(
    ("source", "gradient"),
    [
        (sp.sqrt((x - k) ** 2), 0.3**2 / 2 - 0.3**3 / 3 - 1 / 12),
        (sp.Max(x, k), 0.3**2 / 4 - 0.3**3 / 6),
        (k * sp.Mod(2 * x, 1), 1 / 24),
        (sp.Mod(k, 0.25) + sp.floor(k) * x, 1 / 12),
        ((x**2 - k**2) / (x + k), -1 / 12),
    ],
)
def test_kinks_and_fixed_jumps_have_gradients(source, gradient):
    theta = tensor()
    tn.solve(tn.PDE(LINE), source, values={k: theta}).integral().backward()
    assert theta.grad.item() == pytest.approx(gradient, rel=1e-4)
