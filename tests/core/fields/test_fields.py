import math

import numpy as np
import pytest
import sympy as sp
import torch
from sympy import Add, Mul, cos, exp, sin

import tnpde as tn
from benchmarks.catalogue.references import numeric, true_error
from tnpde.core.fields.cross import Request
from tnpde.core.fields.field import as_field

BOX = tn.Box([(0, 1), (-1, 2), (0.5, 1), (0, 1)])
x, y, z, w = BOX.x


def separated(value, box=BOX, tol=1e-11):
    return tn.Function.of(box, as_field(value, box, "g").separated(Request(tol)))


@pytest.mark.parametrize(
    "expr, rank",
    [
        (sp.pi * sin(x) * exp(y), 1),
        (exp(-3.5 * (x**2 + (y - 0.3) ** 2 + z) + 1), 1),
        (2 ** (x + y), 1),
        (x + y**2 + sp.sqrt(2) * z + w, 2),
        (cos(x + 2 * y - z**2 + 1), 2),
        ((x + y + z + w) ** 2, 3),
        ((x + y + z + w) ** 2.0, 3),
        (sp.Piecewise((3, (x > 0.3) & (y < 0.4)), (1, True)), 2),
        (sp.Piecewise((z, (x > 0.3) | (y < 0.4)), (0, True)), 2),
        (sp.Max(x, 0.2) * sp.Heaviside(y) * sp.besselj(0, z) * sp.erfc(w) * sp.Abs(y - 1), 1),
        (sp.gamma(1 + x) * sp.sinc(y) * sp.sec(z), 1),
    ],
)
def test_structure_is_found_from_the_tree(expr, rank):
    assert as_field(expr, BOX, "g").is_separable
    u = separated(expr)
    assert max(u.ranks) == rank
    assert true_error(u, expr) < 1e-13


@pytest.mark.parametrize(
    "expr",
    [
        sp.log(3 + x + y + z + w),
        sp.sqrt(1 + x**2 + y**2) * sin(z) + w,
        exp(x * y + y * z + z * w),
        sp.sqrt(x**2 + w**2),
        (exp(-40 * x) + y * exp(-41 * x)) * exp(40 * x),
        (x + x * y) / x,
    ],
)
@pytest.mark.parametrize("opaque", [False, True])
def test_the_rest_is_approximated_and_its_error_known(expr, opaque):
    u = separated(numeric(expr, BOX) if opaque else expr, tol=1e-9)
    assert u.error_estimate <= 1e-9
    assert true_error(u, expr) < 3 * u.error_estimate + 1e-13


def test_a_thousand_axes():
    box = tn.Box([(0, 1)] * 1000)
    gaussian = separated(exp(-Add(*(40 * s**2 for s in box.x))), box)
    assert float(gaussian.log_norm()) == pytest.approx(500 * math.log(math.sqrt(math.pi / 80) / 2))
    assert len({id(core) for core in gaussian.train.cores}) == 1
    square = separated(Add(*box.x) ** 2, box)
    assert max(square.ranks) == 3
    assert float(square.integral()) == pytest.approx(500**2 + 1000 / 12)
    assert float(separated(10**400 * Mul(*box.x), box).integral()) == pytest.approx(
        5.0**400 * 0.5**600
    )


@pytest.mark.parametrize(
    "expr, integral",
    [
        (1e5 * exp(-1e10 * (x - 0.3137) ** 2), math.sqrt(math.pi)),
        (1e6 * exp(-1e6 * x), 1),
        (1e5 * exp(1e5 * (x - 1.0)), 1),
        (4e6 * exp(2e3 * (x + w - 2.0)), 1),
        (1e4 * sp.cosh(1e4 * (x - 0.5)) / sp.cosh(5e3), 2),
        (sp.Piecewise((1e6, sp.Abs(x - 0.41) < 1e-6), (0, True)), 2),
        (1e6 * exp(-1e6 * ((x - 0.3) ** 2 + (x - w) ** 2)), math.pi),
    ],
)
def test_an_expression_cannot_hide_a_spike(expr, integral):
    assert float(separated(1 + expr).integral()) / 1.5 == pytest.approx(1 + integral, rel=1e-8)


@pytest.mark.parametrize(
    "value",
    [
        2,
        2.0,
        np.float32(2),
        np.int64(2),
        torch.tensor(2.0),
        sp.Integer(2),
        sp.Lambda(sp.symbols("a:d"), 2 * sp.Symbol("c")),
        lambda p: 2,
        lambda p: [2] * len(p),
        lambda p: 0 * p[:, :1].float() + 2,
    ],
)
def test_ordinary_input_works(value):
    assert separated(value)([[0.1, 0, 1, 1]]).item() == pytest.approx(2)


@pytest.mark.parametrize(
    "value, error, message",
    [
        ("x0 + 1", TypeError, "not str"),
        (None, TypeError, "NoneType"),
        (1j, TypeError, "real number"),
        (math.nan, ValueError, "NaN"),
        (sp.nan, ValueError, "NaN"),
        (sp.oo, ValueError, "inf"),
        (sp.sqrt(y), ValueError, "NaN at x1=-"),
        (sp.I * x * y, ValueError, "is complex.*real"),
        (sp.exp(sp.I * x), ValueError, "is complex"),
        (1 + sp.I, ValueError, "is complex"),
        (sp.Lambda(x, x), TypeError, "each of the 4 axes"),
        (sp.Symbol("t") * x, ValueError, "Use tn.t"),
        (sp.Symbol("k") * x, ValueError, "free symbol k"),
        (sp.Symbol("x0"), ValueError, r"free symbol x0.*domain.x\[0\]"),
        (sp.Function("f")(x), ValueError, r"f\(x0\) cannot be evaluated"),
        (sp.DiracDelta(x - 0.5), ValueError, "cannot be evaluated"),
        (lambda p: p, ValueError, "one value for each"),
        (lambda p: p[:, 1].log(), ValueError, "NaN"),
    ],
)
def test_a_wrong_field_is_refused(value, error, message):
    with pytest.raises(error, match=message):
        separated(value)


@pytest.mark.parametrize("width", [2e-3, 1e-5])
def test_a_train_of_short_pulses_keeps_its_mass(width):
    line = tn.Box([(0, 1)])
    pulses = sp.Piecewise((1 / width, sp.Mod(line.x[0] + 0.05, 0.2) < width), (0, True))
    assert tn.fit(pulses, line).integral().item() == pytest.approx(5, rel=1e-6)


def test_a_coefficient_of_twenty_periods_is_not_taken_for_noise():
    box = tn.Box([(0, 1)] * 2)
    cell = 1 / (2 + 1.8 * sp.sin(40 * sp.pi * box.x[0]) * sp.sin(40 * sp.pi * box.x[1]))
    found, points = as_field(cell, box, "diffusion").separated(Request(1e-7)), box.sample(500)
    assert np.allclose(found(points), sp.lambdify(box.x, cell)(*points.numpy().T), rtol=1e-5)
