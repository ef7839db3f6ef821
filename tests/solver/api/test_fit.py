import numpy as np
import pytest
import scipy.stats as stats
import skfem
import sympy as sp
import torch

import tnpde as tn
from benchmarks.catalogue import uncertain
from benchmarks.catalogue.uncertain import field_error, sampled_error
from tests.support.problems import leaning_bubble

CUBE = tn.Box([(0, 1)] * 5)
RIDGE = 1 / (1 + sp.Add(*CUBE.x))


def ridge(points):
    return 1 / (1 + points.sum(1))


@pytest.mark.parametrize("model", ["train", "tree", [[0, 4], [CUBE.x[2], [3, 1]]]])
def test_a_black_box_is_fitted_and_its_evaluations_counted(model):
    calls = []
    u = tn.fit(lambda p: calls.append(len(p)) or ridge(p), CUBE, method=tn.NaturalGradient(model))
    assert sampled_error(u, RIDGE, CUBE) < 1e-6 and u.error_estimate <= 1e-6
    assert u.evaluations == sum(calls) < 10_000
    assert len(u.history.diagnostics["rip"]) == len(u.history)


def test_a_product_of_many_waves_is_found():
    box = tn.Box([(0, 1)] * 12)
    u = tn.fit(lambda p: torch.sin(2 * np.pi * p).prod(1), box, 1e-4)
    assert sampled_error(u, sp.Mul(*(sp.sin(2 * sp.pi * x) for x in box.x)), box) < 1e-4


def test_sobol_indices_from_samples():
    parameters, expression, first, total = uncertain.ishigami()
    u = tn.fit(lambda p: sp.lambdify(parameters.symbols, expression)(*p.numpy().T), parameters)
    assert torch.stack(u.sobol()).numpy() == pytest.approx(np.array([first, total]), abs=1e-6)


def test_unbounded_laws():
    parameters = tn.Parameters([stats.norm(), stats.gamma(3), stats.beta(0.5, 0.5)])
    u = tn.fit(lambda p: torch.exp(p.sum(1) / 5), parameters)
    mean = np.exp(0.02) / 0.8**3 * stats.beta(0.5, 0.5).expect(lambda y: np.exp(y / 5))
    assert float(u.mean()) == pytest.approx(mean, rel=1e-6)


def test_a_linear_space_as_the_model():
    method = tn.NaturalGradient(tn.natural.Linear(CUBE, 2))
    exact = 3 * sp.Add(*CUBE.x) ** 2
    assert sampled_error(tn.fit(exact, CUBE, method=method), exact, CUBE) < 1e-6


def test_data_are_fitted_down_to_their_noise_and_no_further():
    points = CUBE.sample(2000).numpy()
    values = ridge(points) * (1 + 1e-3 * np.random.default_rng(0).standard_normal(2000))
    u = tn.fit((points.astype(np.float32), values.tolist()), CUBE, 5e-3)
    assert sampled_error(u, RIDGE, CUBE) < 5e-3
    with pytest.raises(tn.AccuracyError, match="held-out") as caught:
        tn.fit((points, values), CUBE, 1e-4)
    best = caught.value.best
    assert sampled_error(best, RIDGE, CUBE) < best.error_estimate
    assert 1e-3 < best.error_estimate < 5e-3  # the noise is part of it


def test_what_cannot_be_fitted_raises():
    with pytest.raises(tn.AccuracyError, match="max_evaluations=1,500") as caught:
        tn.fit(ridge, CUBE, 1e-10, method=tn.NaturalGradient(max_evaluations=1500))
    assert caught.value.best.evaluations <= 1500
    with pytest.raises(tn.AccuracyError, match="zero at all"):
        tn.fit(lambda p: torch.exp(-1e9 * (p - 0.3).square().sum(1)), CUBE)
    with pytest.raises(ValueError, match="NaN"):
        tn.fit(lambda p: torch.log(p[:, 0] - 0.5), CUBE)
    with pytest.raises(ValueError, match="Value 3"):
        tn.fit((CUBE.sample(20), [1, 1, 1, np.nan] * 5), CUBE)
    with pytest.raises(ValueError, match="each of the 5 axes once"):
        tn.fit(ridge, CUBE, method=tn.NaturalGradient([[0, 1], [2, 2]]))


@pytest.mark.parametrize("model", ["train", "tree"])
def test_the_sampled_energy_solves_random_diffusion(model):
    pde, diffusion = uncertain.affine(4)
    u = tn.solve(pde, 1, tol=5e-3, method=tn.NaturalGradient(model))
    assert field_error(u, pde, diffusion, count=3) < 5e-3 and len(u.history)


@pytest.mark.parametrize("domain", [tn.Box([(0, 1)]), tn.Mesh(skfem.MeshLine())])
def test_the_sampled_energy_with_random_boundary_data(domain):
    parameters = tn.Parameters([stats.norm(), stats.uniform(1, 1)])
    (x,), (a, b) = domain.x, parameters.symbols
    exact = sp.exp(a * x / 4) + b * sp.sin(x)
    pde = tn.PDE(domain, b + x, reaction=1, bc=tn.Dirichlet(exact), parameters=parameters)
    u = tn.solve(pde, exact - ((b + x) * exact.diff(x)).diff(x), 1e-5, method=tn.NaturalGradient())
    assert sampled_error(u, exact, domain, parameters) < 1e-5


@pytest.mark.parametrize(("loss", "error"), [(tn.Residual(), 1e-3), (tn.Energy(), 3e-2)])
@pytest.mark.slow
def test_natural_gradient_trains_a_green_s_function(loss, error):
    problem = leaning_bubble()
    model = tn.DecGreenNetTT(problem.pde)
    method = tn.Training(tn.NaturalGradient(), loss, steps=60)
    history = tn.train(model, problem.pde, [problem.source], method=method)
    assert problem.errors(lambda p: model(p, problem.source))[1] < error
    assert len(history.diagnostics["highest_eigenvalue"]) == len(history)


def test_data_that_are_zero_repeated_or_complex():
    square = tn.Box([(0, 1)] * 2)
    points = square.sample(30)
    assert tn.fit((points, np.zeros(30)), square).norm() == 0
    with pytest.raises(tn.AccuracyError, match="too few"):
        tn.fit((points.repeat(10, 1), (1 / (0.2 + points.sum(1))).repeat(10)), square, 1e-4)
    with pytest.raises(TypeError, match="complex"):
        tn.fit((points, np.ones(30) * 1j), square)


SQUARE = tn.Box([(0, 1)] * 2)


@pytest.mark.parametrize(("width", "tol"), [(1e-4, 1e-3), (1e-8, 1e-2)])
def test_a_narrow_peak_is_right_or_refused(width, tol):
    a, b = SQUARE.x[0] - 0.317, SQUARE.x[1] - 0.633
    target = 1 + sp.sin(a * b) + 5 * sp.exp(-(a**2 + b**2 + a * b) / width)
    u = tn.fit(target, SQUARE, tol)
    assert u([[0.317, 0.633]]).item() == pytest.approx(6, rel=0.02)
    assert u.evaluations and len(u.history)
    with pytest.raises(tn.AccuracyError, match="narrow peak"):
        tn.fit(target, SQUARE, tol, method=tn.NaturalGradient(tn.natural.Linear(SQUARE, 6)))


def test_a_fit_is_held_to_the_peaks_of_a_callable():
    assert tn.fit(ridge, CUBE)([[0] * 5]).item() == pytest.approx(1, abs=1e-4)
    with pytest.raises(tn.AccuracyError, match="narrow peak"):
        tn.fit(lambda p: 1 + 5 * torch.exp(-1e7 * (p - 0.3).square().sum(1)), SQUARE, 1e-3)


@pytest.mark.parametrize("jitter", [0, 1e-4])
def test_data_on_a_grid_are_judged_between_its_lines(jitter):
    points = np.array(np.meshgrid(*[np.linspace(0, 1, 21)] * 2)).reshape(2, -1).T
    points = (points + jitter * np.random.default_rng(0).standard_normal(points.shape)).clip(0, 1)
    (x, y), (a, b) = points.T, SQUARE.x
    u = tn.fit((points, np.exp(x * y)), SQUARE, 1e-5)
    assert sampled_error(u, sp.exp(a * b), SQUARE) < 1e-5
    with pytest.raises(tn.AccuracyError, match="held-out slices"):
        tn.fit((points, np.tanh(10 * (x - 0.5)) + y), SQUARE, 1e-3)


def test_a_jump_is_no_lost_peak():
    line = tn.Box([(0, 1)])
    u = tn.fit(lambda p: p[:, 0] > 0.4, line, 0.1)
    assert sampled_error(u, sp.Piecewise((1, line.x[0] > 0.4), (0, True)), line) < 0.1


def test_the_integral_of_a_narrow_peak_is_checked_and_right():
    box = tn.Box([(0, 1)] * 2)
    a, b = box.x[0] - 0.3, box.x[1] - 0.6
    u = tn.fit(sp.exp(-(a**2 + b**2 + a * b) / 1e-7), box, tol=1e-4)
    assert u.integral().item() == pytest.approx(2e-7 * np.pi / 3**0.5, rel=1e-2)


def test_a_fit_is_right_in_the_corners_that_its_samples_never_near():
    box, calls = tn.Box([(0, 1)] * 8), []

    def ridge(points):
        calls.append(len(points))
        return 1 / (1 + points.sum(1))

    u = tn.fit(ridge, box, tol=1e-5)
    u(box.sample(1000)), u.integral()
    assert sum(calls) == u.evaluations
    corners = torch.ones(9, 8, dtype=torch.float64).tril(-1)
    assert (u(corners) - ridge(corners)).abs().max() < 1e-3
