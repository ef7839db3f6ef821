import math

import numpy as np
import pytest
import sympy as sp
import torch
from numpy.testing import assert_allclose

import tnpde as tn
from benchmarks.catalogue.references import numeric, true_error
from tnpde.core.fields.cross import Request
from tnpde.core.fields.field import as_field

BOX = tn.Box([(0, 1), (-1, 2), (1, 3)])
x, y, z = BOX.x
F, G = x**2 * y + z * sp.exp(x), sp.cos(y) * z + sp.Abs(x - sp.Rational(1, 3))
f, g = (tn.Function.of(BOX, as_field(e, BOX, "f").separated(Request())) for e in (F, G))
LIMITS = [(s, *map(int, ends)) for s, ends in zip(BOX.x, BOX.intervals, strict=True)]


def test_arithmetic():
    results = [
        f + g,
        f - g,
        f * g,
        2 * f,
        f * np.float32(2),
        np.float64(2) * f,
        1 - f,
        f / 4,
        -f + 1.5,
    ]
    exact = [F + G, F - G, F * G, 2 * F, 2 * F, 2 * F, 1 - F, F / 4, 1.5 - F]
    assert max(map(true_error, results, exact)) < 1e-13
    assert float((f - f).norm()) == 0
    assert float(((f + 1e-11 * g) - f).norm() / g.norm()) == pytest.approx(1e-11, rel=1e-2)


def test_integrals():
    assert float(f.integral()) == pytest.approx(float(sp.integrate(F, *LIMITS)), rel=1e-13)
    assert float(f.norm()) ** 2 == pytest.approx(
        float(sp.integrate(sp.expand(F**2), *LIMITS)), rel=1e-13
    )
    marginal, points = f.integrate([y]), BOX.sample(7)
    exact = numeric(sp.integrate(F, LIMITS[1]), BOX)(points)
    assert_allclose(marginal(points), exact)
    assert_allclose(marginal(points[:, [0, 2]]), exact)
    assert marginal.grad(points[:, [0, 2]]).shape == (7, 2)
    assert float(marginal.integral()) == pytest.approx(float(f.integral()))
    assert float(marginal.integrate([x, z])) == pytest.approx(float(f.integral()))
    with pytest.raises(TypeError, match="integrated out"):
        float(marginal)


def test_gradients():
    points = torch.cat([BOX.sample(4), torch.tensor([[0.0, 2, 1]])])
    exact = np.stack([numeric(F.diff(s), BOX)(points) for s in BOX.x], 1)
    with torch.no_grad():
        assert_allclose(f.grad(points), exact, atol=1e-11)
    assert torch.autograd.gradcheck(f, BOX.sample(3).requires_grad_())
    assert torch.autograd.gradcheck(f.grad, BOX.sample(3).requires_grad_())


def test_no_points():
    assert f(np.empty((0, 3))).shape == (0,)


def test_the_log_norm_outlives_the_norm():
    box = tn.Box([(0, 10)] * 1000)
    one = tn.Function.of(box, as_field(1, box, "f").separated(Request()))
    assert float(one.log_norm()) == pytest.approx(500 * math.log(10))
    assert one(box.sample(2)).tolist() == pytest.approx([1, 1])


def test_the_export_holds_the_coefficients():
    tensor, points = g.to_tensorly(), BOX.sample(5)
    unit, state = BOX.to_unit(points, points), torch.ones(5, 1, dtype=torch.float64)
    for axis, (features, core) in enumerate(zip(g.features, tensor.factors, strict=True)):
        state = torch.einsum("pr,pn,rns->ps", state, features.values(unit[:, [axis]]), core)
    assert tuple(tensor.rank) == g.ranks
    assert_allclose(state[:, 0], g(points))


def test_functions_on_different_boxes_do_not_mix():
    other = tn.Box([(0, 1)] * 3)
    with pytest.raises(ValueError, match="live on"):
        f + tn.Function.of(other, as_field(1, other, "f").separated(Request()))
    with pytest.raises(ValueError, match="lives on"):
        tn.solve(tn.PDE(other), f)
