import math
from functools import partial

import pytest
import sympy as sp
import torch
from sympy import cos, pi, sin

import tnpde as tn
from benchmarks.catalogue.references import flux, numeric
from benchmarks.catalogue.stationary import cube, made
from tests.support.problems import leaning_bubble

BUBBLE = leaning_bubble()
BOX = BUBBLE.pde.domain
x, y = BOX.x
ADAM = partial(torch.optim.Adam, lr=0.01)
LBFGS = partial(torch.optim.LBFGS, line_search_fn="strong_wolfe")


def error(model, source=BUBBLE.source, exact=BUBBLE.solution):
    points = model.box.sample(1000, seed=7)
    values = torch.from_numpy(numeric(exact, model.box)(points))
    return float((model(points, source).detach() - values).norm() / values.norm())


def trained(model, *options, **more):
    return tn.train(model, BUBBLE.pde, [BUBBLE.source], method=tn.Training(*options, **more))


@pytest.mark.parametrize(
    "build", [tn.PINN, tn.MODNet, tn.DecGreenNet, tn.DecGreenNetNL, tn.DecGreenNetTT]
)
def test_gauss_newton_trains_every_model(build):
    model = build(BOX, hidden=[8], **({} if build is tn.PINN else {"grid": tn.Grid.gauss(BOX, 4)}))
    history = trained(model, tn.GaussNewton(), tn.Residual(128), steps=30)
    assert error(model) < 1e-3
    assert history.error == pytest.approx(error(model), rel=0.3)


def test_the_papers_dense_trunk_and_penalty_reach_four_digits():
    plain = tn.problems.bubble()  # without a boundary factor, this too takes the hidden layers
    model = tn.DecGreenNetTT(BOX, trunk=[16, 16], boundary="penalty")
    tn.train(model, plain.pde, [plain.source])
    assert error(model, plain.source, plain.solution) < 1e-4


@pytest.mark.parametrize("loss", [tn.Residual(), tn.Energy()])
@pytest.mark.parametrize("optimizer, steps", [(ADAM, 300), (LBFGS, 4)])
def test_torch_optimisers(optimizer, steps, loss):
    model = tn.DecGreenNetTT(BOX, hidden=[6])
    history = trained(model, optimizer, loss, steps)
    assert len(history) == len(history.seconds) == steps
    assert error(model) < 0.05


@pytest.mark.parametrize(
    "loss, optimizer, tol", [(tn.Residual(), None, 1e-3), (tn.Energy(4096), LBFGS, 0.1)]
)
def test_every_condition_enters_the_loss(loss, optimizer, tol):
    box, (p, q, r) = cube(3)
    u, a = 2 + sin(2 * pi * p) / 4 + q * r, 1 + q
    bc = [
        tn.Periodic(),
        (tn.Dirichlet(u), tn.Neumann(flux(box, u, a, 1))),
        (tn.Robin(2, 2 * u - flux(box, u, a, 2)), tn.Neumann(flux(box, u, a, 2))),
    ]
    problem, model = made(box, u, bc, diffusion=a), tn.PINN(box, [24])
    loss = loss if optimizer is None else tn.Energy(4096, penalty=300)
    tn.train(
        model,
        problem.pde,
        [problem.source],
        method=tn.Training(optimizer, loss, 120 if optimizer is None else 15),
    )
    assert error(model, 0, u) < tol


def test_a_floating_problem_is_trained_to_zero_mean():
    box, (s,) = cube(1)
    model = tn.PINN(box, [12])
    tn.train(
        model, tn.PDE(box, bc=tn.Neumann()), [pi**2 * cos(pi * s)], method=tn.Training(steps=60)
    )
    assert error(model, 0, cos(pi * s)) < 1e-3


def test_a_greens_function_is_learned_from_measurements_alone():
    modes = [(sin(k * pi * x) * sin(pi * y), (k**2 + 1) * pi**2) for k in (1, 2)]
    points = BOX.sample(200)
    data = [
        (modes[0][0] * modes[0][1], points.tolist(), numeric(modes[0][0], BOX)(points)),
        (modes[1][0] * modes[1][1], modes[1][0]),
    ]
    model = tn.DecGreenNetTT(BOX, rank=2, ranks=2, hidden=[8])
    tn.train(model, BUBBLE.pde, [], data, method=tn.Training(steps=60))
    assert error(model, sum(u * rate for u, rate in modes), sum(u for u, _ in modes)) < 1e-3


def test_alternating_solves_keep_the_models_widths_and_rank_limits():
    model = tn.DecGreenNetTT(BOX, rank=2, ranks=3, hidden=[5, 7], activation="sin")
    before = [p.clone() for p in model.trunk.networks.parameters()]
    method = tn.Training(tn.Alternating(hidden=False))
    history = tn.train(model, BUBBLE.pde, [sp.exp(k * x * y) for k in range(4)], method=method)
    assert model.trunk.ranks == (2, 3, 1)
    assert all(map(torch.equal, before, model.trunk.networks.parameters()))
    assert 1e-4 < history.error < 0.5


@pytest.mark.parametrize("how", ["interrupted", "nan", "callback"])
def test_however_training_ends_the_best_model_is_left(how):
    model, states = tn.PINN(BOX, [8]), {}

    def meddle(history):
        states[len(history)] = error(model)
        if len(history) == 120:
            with torch.no_grad():
                model.network.heads[0].mul_(math.nan if how == "nan" else 100)
            if how == "interrupted":
                raise KeyboardInterrupt
            return how == "callback"
        return False

    history = trained(model, ADAM, tn.Residual(64), callbacks=[meddle])
    assert history.stopped == how
    assert history.best_step in (50, 100)
    assert error(model) == states[history.best_step]


def test_training_stops_when_validation_does_not_improve():
    history = trained(
        tn.PINN(BOX, [4]), partial(torch.optim.SGD, lr=0.0), tn.Residual(8), patience=2
    )
    assert (history.stopped, len(history)) == ("patience", 100)


def test_the_progress_bar_is_quiet_unless_asked_for(capsys):
    for progress in (None, True):
        tn.train(tn.PINN(BOX), BUBBLE.pde, [1], method=tn.Training(steps=1), progress=progress)
        assert ("train" in capsys.readouterr().err) == bool(progress)
