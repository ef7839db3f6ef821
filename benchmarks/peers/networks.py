"""tnpde's neural cores beside DeepXDE, which gets ten times our time, and then up to a minute.

DeepXDE has a 3 by 32 network in float64, with zero boundary values built in. It takes Adam steps
for a third of its time and L-BFGS steps for the rest; the better of two activations counts.
"""

import os
import time

os.environ["DDE_BACKEND"] = "pytorch"

import deepxde as dde
import numpy as np
import sympy as sp
import torch

import tnpde as tn
from benchmarks.catalogue.references import numeric
from benchmarks.reports.figures import front, panels, save
from benchmarks.reports.table import header, row, timed


def sines():
    """A problem, and its source as the peer takes it."""
    own = tn.problems.sines(4)
    return (
        own.pde,
        own.source,
        own.solution,
        lambda x: 16 * np.pi**2 * torch.sin(2 * np.pi * x).prod(1, True),
    )


def pairs():
    box = tn.Box([(0, 1)] * 10)
    u = sp.Add(*(a * b for a, b in zip(box.x[::2], box.x[1::2], strict=True)))
    return tn.PDE(box, bc=tn.Dirichlet(u)), 0, u, lambda x: 0


def error(function, exact, box):
    points = box.sample(4000, seed=1).numpy()
    values = numeric(exact, box)(points)
    return float(np.linalg.norm(np.ravel(function(points)) - values) / np.linalg.norm(values))


def peer(pde, exact, source, activation, seconds):
    """With boundary data other than zero they are a penalty: the only smooth function at hand
    that has them is the solution itself."""
    box, start = pde.domain, time.perf_counter()
    dde.config.set_random_seed(0)
    geometry = dde.geometry.Hypercube(box.low, box.high)
    network = dde.nn.FNN([box.dim, 32, 32, 32, 1], activation, "Glorot normal")
    conditions = []
    if pde.equation.boundary.has_data:
        conditions.append(
            dde.icbc.DirichletBC(
                geometry, lambda x: numeric(exact, box)(x)[:, None], lambda x, on: on
            )
        )
    else:
        network.apply_output_transform(lambda x, u: (1 - x**2).prod(1, True) * u)
        network.apply_feature_transform(lambda x: 8 * x)  # so that it starts with short waves

    def residual(x, u):
        return sum(dde.grad.hessian(u, x, i=k, j=k) for k in range(box.dim)) + source(x)

    data = dde.data.PDE(
        geometry,
        residual,
        conditions,
        num_domain=1000 if conditions else 4000,
        num_boundary=500 * len(conditions),
    )
    model, weights = dde.Model(data, network), [1] + [100] * len(conditions)
    model.compile("adam", lr=3e-3, loss_weights=weights, verbose=0)
    while time.perf_counter() - start < seconds / 3:
        model.train(iterations=10, verbose=0)
    dde.optimizers.config.LBFGS_options.update(maxiter=10, iter_per_step=10, fun_per_step=15)
    model.compile("L-BFGS", loss_weights=weights, verbose=0)
    while time.perf_counter() - start < seconds:
        model.train(verbose=0)
    return time.perf_counter() - start, error(model.predict, exact, box)


def main():
    dde.config.set_default_float("float64")
    figure, axes = panels(2)
    header("Problem", "Solver", "Seconds", "Error")
    tn.learn(tn.problems.bubble().pde, [1], 1e-2)  # the first call in a process pays for imports
    for (name, build), panel in zip(
        (("sines, d = 4", sines), ("harmonic pairs, d = 10", pairs)), axes, strict=True
    ):
        pde, source, exact, theirs = build()
        u, seconds = timed(lambda pde=pde, source=source: tn.learn(pde, [source])(source))
        ours = seconds, error(lambda points, u=u: u(points).numpy(), exact, pde.domain)
        row(name, "tnpde, neural", *ours)
        runs = []
        for factor, activations in ((10, ("sin", "tanh")), (100, ("sin",))):
            for activation in activations:
                runs.append(peer(pde, exact, theirs, activation, min(factor * seconds, 60)))
                row(name, f"DeepXDE, {activation}", *runs[-1])
        front(panel, [ours], "tnpde, neural cores")
        front(panel, runs, "DeepXDE")
        panel.set(title=name, xlabel="seconds", ylabel="relative L2 error")
    save(figure, "networks")


if __name__ == "__main__":
    main()
