"""Every model passes the same tests."""

from functools import partial
from itertools import pairwise

import pytest
import sympy as sp
import torch

import tnpde as tn
from tnpde.core.fields.field import as_field

BOX = tn.Box([(0, 1), (-1, 2), (0, 2)])
x, y, z = BOX.x
SOURCE = sp.sin(x) * y + z
MODELS = {
    "PINN": tn.PINN,
    "MOD-Net": partial(tn.MODNet, grid=tn.Grid.random(BOX, 3)),
    "DecGreenNet": tn.DecGreenNet,
    "DecGreenNet-NL": tn.DecGreenNetNL,
    "TT": tn.DecGreenNetTT,
    "TT-C": partial(tn.DecGreenNetTT, groups=[[0, 2], [1]]),
    "TT, dense trunk": partial(tn.DecGreenNetTT, trunk=[8, 8]),
}
everywhere = pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)


@everywhere
@pytest.mark.parametrize("activation", ["tanh", "sin", "relu3"])
def test_derivatives_match_autograd(build, activation):
    model = build(BOX, activation=activation, raw_inputs=activation == "relu3")
    points = BOX.sample(4).requires_grad_()
    value = model(points, SOURCE)
    (first,) = torch.autograd.grad(value.sum(), points, create_graph=True)
    (second,) = torch.autograd.grad(first[:, 1].sum(), points)
    codes = model.encode([model.prepare(as_field(SOURCE, BOX, "g"))])
    jet = model.respond(BOX.to_unit(points, points), codes, [(), (2,), (1, 1), (1, 2)])[:, :, 0]
    exact = torch.stack([value, 2 * first[:, 2], 9 * second[:, 1], 6 * second[:, 2]])
    assert (jet - exact).norm() < 1e-11 * exact.norm()


@everywhere
def test_zero_boundary_values_are_built_in_unless_left_to_a_penalty(build):
    faces = [[0, 0.3, 1], [0.5, 2, 1], [0.5, 0.3, 0]]
    assert build(BOX)(faces, SOURCE).abs().max() < 1e-14
    assert build(BOX, boundary="penalty")(faces, SOURCE).abs().min() > 1e-8


@everywhere
def test_a_model_is_an_ordinary_module(build):
    state, points = torch.get_rng_state(), BOX.sample(5)
    model, other = build(BOX), build(BOX, seed=1)
    assert torch.equal(state, torch.get_rng_state())
    assert not torch.allclose(model(points, SOURCE), other(points, SOURCE), rtol=1e-3, atol=0)
    other.load_state_dict(model.state_dict())
    exact = model(points, SOURCE)
    assert torch.equal(other(points, SOURCE), exact)
    single = other.float()(points, SOURCE)
    assert single.dtype == torch.float32
    assert (single - exact).norm() < 1e-4 * exact.norm()


def test_a_train_gives_the_same_answer_on_another_grid():
    model, points = tn.DecGreenNetTT(BOX), BOX.sample(5)
    before, model.grid = model(points, SOURCE), tn.Grid.gauss(BOX, 60)
    assert torch.allclose(model(points, SOURCE), before, rtol=1e-9)


def test_the_papers_architecture_can_be_built_exactly():
    box = tn.Box([(0, 1)] * 2)
    model = tn.DecGreenNetTT(
        box,
        rank=6,
        ranks=3,
        trunk=[512, 512],
        hidden=[[64] * 3, [64] * 2],
        grid=tn.Grid.random(box, 10),
        activation="relu3",
        boundary="penalty",
        raw_inputs=True,
    )
    networks = [[2, 512, 512, 6], [1, 64, 64, 64, 18], [1, 64, 64, 3]]
    exact = sum((a + 1) * b for sizes in networks for a, b in pairwise(sizes))
    assert sum(p.numel() for p in model.parameters() if p.requires_grad) == exact


@pytest.mark.parametrize(
    "options, message",
    [
        ({"rank": 0}, "positive integers"),
        ({"ranks": [2]}, "2 inner bonds"),
        ({"hidden": [[4], [4]]}, "3 cores"),
        ({"activation": "relu"}, "'relu'"),
        ({"rank": 10**5, "ranks": 10**5}, "memory limit"),
        ({"groups": [[0, 1], [2]], "grid": tn.Grid.gauss(BOX)}, "The grid has the groups"),
    ],
)
def test_a_wrong_model_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tn.DecGreenNetTT(BOX, **options)
