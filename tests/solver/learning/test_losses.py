import numpy as np
import pytest
import sympy as sp
import torch

import tnpde as tn
from benchmarks.catalogue.references import numeric
from tnpde.core.fields.cross import Request
from tnpde.core.fields.field import as_field
from tnpde.solver.learning.losses import Objective
from tnpde.solver.problems.weak_form import WeakForm

BOX = tn.Box([(0, 1), (-1, 2)])
x, y = BOX.x
A, C, SOURCES = sp.Matrix([[2 + x * y, y / 4], [y / 4, 1 + x]]), 1 + x, [sp.sin(x + y), x * y]
PDE = tn.PDE(BOX, A, reaction=C)


def by_autograd(model, loss):
    """The loss from its formula, by a Gauss rule."""
    ((nodes, weights),) = tn.Grid.gauss(BOX, 40).flattened().rules
    points, total = (torch.from_numpy(BOX.low + BOX.lengths * nodes.numpy())).requires_grad_(), 0
    px, py = points.T
    a = torch.stack([torch.stack([2 + px * py, py / 4]), torch.stack([py / 4, 1 + px])])
    for source in SOURCES:
        u, g = model(points, source), torch.from_numpy(numeric(source, BOX)(points.detach()))
        (slope,) = torch.autograd.grad(u.sum(), points, create_graph=True)
        flux = torch.einsum("ijn,nj->in", a, slope)
        div = sum(
            torch.autograd.grad(flux[k].sum(), points, create_graph=True)[0][:, k] for k in range(2)
        )
        energy = ((flux.T * slope).sum(1) + (1 + px) * u**2) / 2 - g * u
        total = (
            total + weights @ (energy if loss is tn.Energy else (-div + (1 + px) * u - g) ** 2) / 2
        )
    return total


@pytest.mark.parametrize("loss", [tn.Residual, tn.Energy])
@pytest.mark.parametrize("points, tol", [(None, 1e-10), (100_000, 0.03)])
def test_losses_and_their_gradients_match_the_formula(loss, points, tol):
    model, fields = tn.DecGreenNetTT(BOX, hidden=[6]), [as_field(g, BOX, "g") for g in SOURCES]
    objective = Objective(model, WeakForm(PDE.equation, Request()), fields, None, loss(points), 0)
    parameters = [p for p in model.parameters() if p.requires_grad]
    mine, exact = (
        torch.cat(
            [part.flatten() for part in (value.detach(), *torch.autograd.grad(value, parameters))]
        )
        for value in (objective(objective.draw()), by_autograd(model, loss))
    )
    assert float(mine[0]) == pytest.approx(float(exact[0]), rel=tol)
    assert (mine - exact).norm() < tol * exact.norm()


def test_a_loss_that_does_not_exist_is_refused():
    energy, jump = tn.Training(loss=tn.Energy()), 1 + sp.Heaviside(x - 0.5)
    with pytest.raises(ValueError, match="symmetric"):
        tn.train(tn.PINN(BOX), tn.PDE(BOX, advection=[1, 0]), [1], method=energy)
    with pytest.raises(ValueError, match="residual does not exist"):
        tn.train(tn.PINN(BOX), tn.PDE(BOX, jump), [1])
    with pytest.raises(ValueError, match="sum of squares"):
        tn.train(tn.PINN(BOX), PDE, [1], method=tn.Training(tn.GaussNewton(), tn.Energy()))
    with pytest.raises(ValueError, match="2 points and 3 values"):
        tn.train(tn.PINN(BOX), PDE, [], [(1, np.zeros((2, 2)), [1, 2, 3])])
