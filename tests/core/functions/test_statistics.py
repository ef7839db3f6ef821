import numpy as np
import pytest
import scipy.stats as stats
import sympy as sp

import tnpde as tn
from benchmarks.catalogue.uncertain import ishigami
from tnpde.core.spaces.box import Box

PARAMETERS = tn.Parameters([stats.norm(1, 2), stats.uniform(0, 1), stats.gamma(3)])
JOINT = Box.of([*tn.Box([(0, 2)]).axes, *PARAMETERS.axes])
x, a, b, c = JOINT.x


def test_the_sobol_indices_of_ishigami_s_function():
    parameters, expression, first, total = ishigami()
    indices = tn.fit(expression, parameters).sobol()
    assert indices.first.numpy() == pytest.approx(first, abs=1e-12)
    assert indices.total.numpy() == pytest.approx(total, abs=1e-12)


def test_moments_of_a_field_and_of_its_integral():
    u = tn.fit(x * a + x**2 * b * c, JOINT)
    assert u.mean()([[0.5]]).item() == pytest.approx(0.5 + 0.25 * 1.5)
    assert u.variance()([[0.5]]).item() == pytest.approx(0.25 * 4 + 0.5**4 * (4 - 2.25))
    total = u.integrate(x)
    assert total([[1.0, 0.5, 2.0]]).item() == pytest.approx(2 + 8 / 3)
    assert float(total.mean()) == pytest.approx(2 + 4) == u.integral().item()
    assert float(total.variance()) == pytest.approx(4 * 4 + 64 / 9 * 1.75)
    assert ((u - u.mean()).norm() ** 2).item() == pytest.approx(u.variance().integral().item())


def test_sobol_indices_over_space_and_at_points():
    u = tn.fit(x * a + b, JOINT)
    shares = np.array([4 * 8 / 3, 2 / 12, 0])
    assert u.sobol().first.numpy() == pytest.approx(shares / shares.sum())
    assert u.sobol([[0.0], [1.0]]).total.numpy() == pytest.approx(
        np.array([[0, 1, 0], [48 / 49, 1 / 49, 0]])
    )


def test_a_variance_far_below_the_squared_mean_keeps_its_digits():
    assert float(tn.fit(1 + a / 10**9, PARAMETERS).variance()) == pytest.approx(4e-18, rel=1e-5)


def test_a_jump_and_an_exponential_under_their_laws():
    u = tn.fit(sp.Piecewise((sp.exp(a), a < 2), (0, True)) * sp.sqrt(b), PARAMETERS)
    exact = np.exp(3) * stats.norm.cdf(2, 5, 2) * 2 / 3
    assert float(u.mean()) == pytest.approx(exact, rel=1e-9)


def test_a_function_of_the_parameters_combines_with_a_field():
    product = tn.fit(x * b, JOINT) * tn.fit(a * c, PARAMETERS)
    assert product([[2, 3, 0.5, 4]]).item() == pytest.approx(12)


def test_what_has_no_moments_says_so():
    with pytest.raises(ValueError, match="no parameters"):
        tn.fit(x, tn.Box([(0, 2)])).variance()
    with pytest.raises(ValueError, match="no Sobol indices"):
        tn.fit(x, JOINT).sobol()
