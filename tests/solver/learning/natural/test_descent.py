import numpy as np
import pytest
import scipy.stats as stats
import sympy as sp
import torch

import tnpde as tn
from benchmarks.catalogue import slides
from benchmarks.catalogue.uncertain import sampled_error
from tnpde import natural

QUASI = {"projection": "quasi", "step": "constant"}


def test_the_expected_error_contracts_by_the_theory_s_factor():
    target = slides.NORMAL.x[0] ** 3  # 3 He₁ + He₃, of squared norm 15
    exact, errors = np.array([0, 3, 0, 6**0.5, 0, 0, 0]), []
    for seed in range(600):
        descent = slides.hermite(seed, target=target, samples=7, **QUASI)
        descent.step()
        errors.append(np.square(descent.model.parameters.numpy() - exact).sum() / 15)
    assert np.mean(errors) == pytest.approx(6 / 13, abs=3 * stats.sem(errors))
    assert stats.sem(errors) < 0.02


def test_the_loss_settles_at_the_theory_s_level():
    (x,) = slides.UNIT.x
    loss = natural.Distance(sp.legendre(5, 2 * x - 1) * 11**0.5, slides.UNIT)
    descent = natural.Descent(
        natural.Linear(slides.UNIT, 3), loss, natural.Scheme(samples=6, **QUASI)
    )
    levels = []
    for _ in range(2000):
        descent.step()
        levels.append(1 + float(descent.model.parameters.square().sum()))
    assert np.mean(levels) == pytest.approx(1 + 4 / 9, abs=0.03)


def test_optimal_samples_are_stable_where_plain_ones_are_not():
    optimal, plain = (slides.hermite(0, samples=300, sampling=own) for own in ("optimal", "plain"))
    history = optimal.run(3)
    plain.step()
    assert max(history.diagnostics["rip"]) < 0.5 < plain.notes["rip"]
    assert history.diagnostics["christoffel"] == pytest.approx([7] * 3)
    assert optimal.model.christoffel([[0.0]]).item() == pytest.approx(
        1 + 1 / 2 + 9 / 24 + 225 / 720
    )


def test_least_squares_draws_again_and_then_more():
    descent = slides.hermite(0, samples=7, projection="least-squares")
    descent.step()
    assert descent.notes["rip"] <= 0.5 and descent.notes["samples"] > 7


@pytest.mark.parametrize(
    ("step", "sizes"),
    [
        ("constant", [0.7] * 3),
        ("decreasing", [0.7, 0.7 * 2**-0.9, 0.7 * 3**-0.9]),
        (natural.Mixed(switch=2, power=1), [0.7, 0.7, 0.35]),
        (lambda line: 0.1 * line.number, [0.1, 0.2, 0.3]),
    ],
)
def test_step_rules(step, sizes):
    assert slides.hermite(0, samples=14, step=step).run(3).diagnostics["step"] == pytest.approx(
        sizes
    )


def test_the_euclidean_projection_is_sgd():
    points = slides.UNIT.sample(200)

    def fixed(tangent, count, rng):
        return natural.Sample(points, torch.full((200,), 1 / 200).double(), tangent.design(points))

    descent = slides.shallow(0, projection="sgd", sampling=fixed, step=natural.Constant(0.01))
    descent.model.cut = 1e-12
    start = descent.model.parameters.clone().requires_grad_()
    misfit = descent.model.with_parameters(start)(points) - torch.sin(2 * np.pi * points[:, 0])
    (gradient,) = torch.autograd.grad(misfit.square().mean() / 2, start)
    descent.step()
    assert torch.allclose(descent.model.parameters, start - 0.01 * gradient, atol=1e-8)


def test_natural_gradient_beats_sgd_on_the_shallow_network():
    ngd, sgd = slides.shallow(1), slides.shallow(1, projection="sgd", sampling="plain")
    ngd.run(100), sgd.run(100)
    assert 1000 * ngd.validate() < sgd.validate()


def test_the_gramian_s_eigenvalues_are_those_of_the_features():
    tangent = natural.Span(slides.UNIT, lambda x: x ** torch.arange(3)).tangent()
    hilbert = np.linalg.eigvalsh(1 / (1 + np.add.outer(np.arange(3), np.arange(3))))
    assert tangent.eigenvalues == pytest.approx(hilbert[[0, -1]], rel=1e-2)


def test_the_dirichlet_energy_trains_a_space_of_x_and_y():
    parameters = tn.Parameters([stats.uniform(1, 1)])
    (x,), (y,) = slides.UNIT.x, parameters.symbols
    pde = tn.PDE(slides.UNIT, y, parameters=parameters)
    model = natural.Span(pde, lambda p: p[:, 1:] ** torch.arange(4), inner="h1")
    descent = natural.Descent(
        model,
        natural.DirichletEnergy(pde, 2),
        natural.Scheme(samples=2000, step=natural.Mixed(5, size=0.7, power=1)),
    )
    for _ in range(300):
        descent.step()
    assert sampled_error(descent.model, x * (1 - x) / y, slides.UNIT, parameters) < 1e-2


@pytest.mark.parametrize(
    "options",
    [{"step": "fast"}, {"projection": natural.LeastSquares}, {"samples": 0}, {"model": "bush"}],
)
def test_a_wrong_part_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tn.NaturalGradient(**options)
