import numpy as np
import pytest
import scipy.stats as stats
import skfem
import sympy as sp
import torch

import tnpde as tn
from benchmarks.catalogue import uncertain
from benchmarks.catalogue.uncertain import field_error, sampled_error

LINE, SQUARE = tn.Box([(0, 1)]), uncertain.SQUARE
x, z = SQUARE.x
MIXED = tn.Parameters([stats.norm(), stats.beta(2, 3), stats.gamma(2), stats.uniform(1, 1)])
a, b, c, d = MIXED.symbols


def test_affine_diffusion_has_the_published_moments():
    pde, diffusion = uncertain.affine()
    u = tn.solve(pde, 1, tol=1e-3)
    total, (mean, variance) = u.integrate(SQUARE.x), uncertain.MOMENTS["affine"]
    assert float(total.mean()) == pytest.approx(mean, rel=1e-5)
    assert float(total.variance()) == pytest.approx(variance, rel=1e-3)
    assert field_error(u, pde, diffusion, count=2) < 1e-3


def test_lognormal_diffusion_against_finite_elements():
    pde, diffusion = uncertain.lognormal(3)
    assert field_error(tn.solve(pde, 1, tol=1e-3), pde, diffusion, count=2) < 1e-3


def test_parameters_in_every_kind_of_field():
    exact, diffusion = sp.exp(a * x / 3) * sp.sin(x + b) + c * x**2 * d, sp.exp(a * x / 4) + b
    flux = diffusion * exact.diff(x)
    bc = [(tn.Dirichlet(exact), tn.Robin(d, flux + d * exact))]
    pde = tn.PDE(LINE, diffusion, [b], c, bc, parameters=MIXED)
    u = tn.solve(pde, -flux.diff(x) + b * exact.diff(x) + c * exact, tol=1e-5)
    assert sampled_error(u, exact, LINE, MIXED) < 1e-5


@pytest.mark.parametrize(
    ("law", "diffusion"),
    [
        (stats.norm(), lambda y: sp.exp(y)),
        (stats.lognorm(0.4), lambda y: y + sp.Rational(1, 10)),
        (stats.gamma(2), lambda y: 1 + y),
        (stats.beta(0.5, 0.5), lambda y: sp.Rational(1, 20) + y),
        (stats.norm(), lambda y: 1 + y**2),
        (stats.norm(), lambda y: sp.Piecewise((1, y < 0.5), (3, True))),
        (stats.triang(0.2), lambda y: 1 + abs(y - 0.6)),
    ],
)
def test_a_constant_random_diffusion_has_the_mean_of_its_inverse(law, diffusion):
    parameters = tn.Parameters([law])
    (y,) = parameters.symbols
    u = tn.solve(tn.PDE(LINE, diffusion(y), parameters=parameters), 8, tol=1e-7)
    assert sampled_error(u, 4 * x * (1 - x) / diffusion(y), LINE, parameters) < 1e-7


def test_a_callable_gets_the_parameters_after_space():
    parameters = tn.Parameters([stats.norm(), stats.uniform(1, 1)])
    pde = tn.PDE(LINE, lambda p: p[:, 2], parameters=parameters)
    u = tn.solve(pde, lambda p: 2 * torch.cos(p[:, 1]))
    assert sampled_error(u, x * (1 - x) * sp.cos(a) / b, LINE, parameters) < 1e-6


def test_a_random_source_in_twenty_dimensions():
    box = tn.Box([(0, 1)] * 20)
    exact = sp.Mul(*(sp.sin(sp.pi * own) for own in box.x)) * (1 + a * b)
    u = tn.solve(tn.PDE(box, parameters=MIXED), 20 * sp.pi**2 * exact, tol=1e-8)
    assert sampled_error(u, exact, box, MIXED) < 1e-8


def test_pure_neumann_data_must_balance_for_each_parameter():
    pde = tn.PDE(LINE, d, bc=tn.Neumann(), parameters=MIXED)
    u = tn.solve(pde, sp.pi**2 * sp.cos(sp.pi * x) * a)
    assert sampled_error(u, sp.cos(sp.pi * x) * a / d, LINE, MIXED) < 1e-6
    with pytest.raises(ValueError, match="no solution"):
        tn.solve(pde, a + sp.cos(sp.pi * x))


@pytest.mark.parametrize(
    "diffusion",
    [
        1 + a / 100,
        1000 - c,
        c,
        b - 0.01 + x,
        2 - d + z * x,
        1.99 - d + (x - 0.3) ** 2,
        1 + a**3 / 10**6,
    ],
)
def test_diffusion_must_be_positive_for_every_parameter(diffusion):
    with pytest.raises(ValueError, match="for every value of the parameters"):
        tn.PDE(SQUARE, diffusion, parameters=MIXED)


def test_a_series_that_turns_negative_only_in_a_corner_is_refused():
    pde, diffusion = uncertain.affine()
    with pytest.raises(ValueError, match="positive"):
        tn.PDE(SQUARE, 1 + 1.16 * (diffusion - 1), parameters=pde.parameters)


def test_a_parameter_outside_its_support_is_named():
    u = tn.solve(tn.PDE(LINE, d, parameters=MIXED), 1)
    with pytest.raises(ValueError, match=r"y1 is 1\.5"):
        u(np.array([[0.5, 0, 1.5, 1, 1]]))


def normal_scores():
    scores = np.linspace(-7.5, 7.5, 3001)
    return scores, stats.norm.pdf(scores)


@pytest.mark.parametrize(("shape", "offset"), [(1.2, 1), (0.3, 0)])
def test_a_lognormal_law_as_the_diffusion(shape, offset):
    parameters, (scores, weights) = tn.Parameters([stats.lognorm(shape)]), normal_scores()
    u = tn.solve(tn.PDE(LINE, offset + parameters.x[0], parameters=parameters), 8, 1e-4)
    own = np.exp(shape * scores)
    exact, found = 1 / (offset + own), u(np.c_[0 * own + 0.5, own]).numpy()
    assert weights @ (found - exact) ** 2 < 1e-8 * (weights @ exact**2)


@pytest.mark.parametrize(
    ("domain", "method", "spread", "tol"),
    [(LINE, tn.NaturalGradient(), 0.5, 1e-3), (tn.Mesh(skfem.MeshLine()), None, 1.25, 1e-6)],
)
def test_an_error_in_a_tail_is_seen(domain, method, spread, tol):
    parameters, (scores, weights) = tn.Parameters([stats.norm(0, spread)]), normal_scores()
    pde = tn.PDE(domain, sp.exp(parameters.x[0]), parameters=parameters)
    u, exact = tn.solve(pde, 8, tol, method=method), np.exp(-spread * scores)
    found = u(np.c_[0 * scores + 0.5, spread * scores]).numpy()
    error = (weights @ (found - exact) ** 2 / (weights @ exact**2)) ** 0.5
    assert error < 1.5 * u.error_estimate and error < tol


def test_a_diffusion_of_too_wide_a_range_or_that_nears_zero_too_often():
    wide, flat = tn.Parameters([stats.norm(0, 2.5)]), tn.Parameters([stats.expon()])
    with pytest.raises(tn.AccuracyError, match="orders of magnitude"):
        tn.solve(tn.PDE(LINE, sp.exp(wide.x[0]), parameters=wide), 1)
    with pytest.raises(ValueError, match="must be positive"):
        tn.PDE(LINE, flat.x[0], parameters=flat)
