"""What the files of each format version hold, and short runs of training to resume or to share.

``python -m tests.support.saved FILE`` writes the present version's file.
"""

import sys

import numpy as np
import pytest
import scipy.stats
import skfem
import sympy as sp
import torch

import tnpde as tn

LINE, SQUARE = tn.Box([(0, 1)]), tn.Box([(0, 1)] * 2)
x, y = SQUARE.x
OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "lbfgs": lambda parameters: torch.optim.LBFGS(parameters, max_iter=2),
    "gauss-newton": tn.GaussNewton(),
    "natural": tn.NaturalGradient(),
}


def trained(
    optimizer, path=None, callback=lambda history: False, sources=(1, x, x * y), loss=None, steps=6
):
    """A small model's parameters after a few steps, and its history."""
    model = tn.DecGreenNetTT(SQUARE, rank=2, ranks=2, hidden=[3])
    checkpoint = path and tn.Checkpoint(path, seconds=0)
    loss = loss or tn.Residual(points=32)
    method = tn.Training(
        OPTIMIZERS[optimizer], loss, steps, callbacks=[callback], checkpoint=checkpoint
    )
    history = tn.train(
        model, tn.PDE(SQUARE, bc=[tn.Dirichlet(), tn.Neumann(1)]), sources, method=method
    )
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach(), history


def contents(checkpoint):
    parameters, wave = tn.Parameters([scipy.stats.norm()]), sp.sin(sp.pi * x)
    green = tn.green(tn.PDE(LINE, 2, bc=tn.Dirichlet(1)), 1e-3)
    green(1)
    trained("adam", checkpoint, steps=2)
    rod = tn.Mesh(skfem.MeshLine())
    return {
        "random": tn.solve(tn.PDE(LINE, parameters=parameters), 8 * parameters.x[0], 1e-2),
        "mesh": tn.solve(tn.PDE(tn.Mesh(skfem.MeshLine())), 8),
        "green": green,
        "learned": tn.learn(tn.PDE(LINE), [1], 1e-3),
        "kernel": tn.evolve(tn.PDE(LINE), wave, 0.1, tol=1e-3),
        "steps": tn.evolve(tn.PDE(LINE, 1 + tn.t), wave, 0.1, tol=1e-3),
        "training": tn.load(checkpoint),
        "field": tn.PDE(rod, tn.solve(tn.PDE(rod, reaction=1, bc=tn.Neumann()), 2)),
        "random in time": tn.evolve(
            tn.PDE(rod, bc=tn.Neumann(), parameters=parameters), 0, 1, parameters.x[0], 1e-3
        ),
    }


def check(saved):
    middle = [[0.5]]
    found = [
        saved["random"].variance()(middle),
        saved["mesh"](middle),
        saved["green"](16)(middle) / 2,
        saved["learned"](8)(middle),
        saved["kernel"].at(0.05)(middle) / np.exp(-0.05 * np.pi**2),
        saved["steps"].at(0.05)(middle) / np.exp(-0.05125 * np.pi**2),
    ]
    assert torch.cat(found).tolist() == pytest.approx([1] * 6, rel=2e-3)
    if "field" in saved:  # from version 2 on
        assert tn.solve(saved["field"], 16)(middle).item() == pytest.approx(1, rel=2e-3)
        variance = saved["random in time"].at(0.5).variance()(middle).item()
        assert variance == pytest.approx(0.25, rel=2e-3)
    assert saved["training"].history.loss == pytest.approx(trained("adam", steps=2)[1].loss)


if __name__ == "__main__":
    tn.save(contents(sys.argv[1]), sys.argv[1])
