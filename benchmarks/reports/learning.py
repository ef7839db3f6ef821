"""``learn`` and ``train`` with default settings, against independent references."""

from functools import partial

import numpy as np
import sympy as sp

import tnpde as tn
from benchmarks.catalogue.comparisons import reaction_diffusion
from benchmarks.catalogue.families import moving_peaks, widening_peaks
from benchmarks.catalogue.references import true_error
from benchmarks.catalogue.solvers import distance
from benchmarks.catalogue.stationary import thin_layers
from benchmarks.reports.table import header, row, timed, wanted


def paper():
    bubble = tn.problems.bubble(15)
    jobs = [("bubble, d=2", bubble, [bubble.source], 1e-6)]
    jobs.append(
        (
            "bubble, from a = 10, ..., 100 to a = 15",
            bubble,
            [tn.problems.bubble(a).source for a in range(10, 101, 10)],
            1e-6,
        )
    )
    for dim in (2, 3, 4, 100):
        problem = tn.problems.sines(dim)
        jobs.append((f"sines, d={dim}", problem, [problem.source], 1e-5 if dim == 100 else 1e-6))
    for name, problem, sources, tol in jobs:
        G, seconds = timed(tn.learn, problem.pde, sources, tol)
        u, each = timed(G, problem.source)
        row(name, f"{tol:.0e}", problem.errors(u)[1], seconds, each)


def families():
    for name, family in (
        ("24 Gaussians of varying width, d=8", widening_peaks()),
        ("81 moving Gaussians, d=4", moving_peaks()),
    ):
        G, seconds = timed(tn.learn, family.pde, family.sources, family.tol)
        solutions, each = timed(G, [source for source, _ in family.unseen])
        worst = max(
            true_error(u, exact, 1000)
            for u, (_, exact) in zip(solutions, family.unseen, strict=True)
        )
        points = family.pde.domain.sample(2000)
        values = np.linalg.svd(
            [(v := G(source)(points).numpy()) / np.linalg.norm(v) for source in family.sources],
            compute_uv=False,
        )
        rank = (values > family.tol * values[0]).sum()
        row(
            f"{name} (numerical rank {rank})",
            f"{family.tol:.0e}",
            worst,
            seconds,
            each / len(solutions),
        )


def ridges():
    pde = widening_peaks().pde

    def source(a):
        return 1 / (1 + a * sp.Add(*pde.domain.x) / 8)

    G, seconds = timed(tn.learn, pde, [source(a) for a in np.linspace(1, 10, 24)], 1e-4)
    unseen = [source(a) for a in (1.2, 3.3, 7.7)]
    solutions, each = timed(G, unseen)
    tight = tn.green(pde, 1e-6)(unseen)
    worst = max(float((u - v).norm() / v.norm()) for u, v in zip(solutions, tight, strict=True))
    row("24 sources 1/(1 + a Σx/8), d=8", "1e-04", worst, seconds, each / 3)


def coefficients():
    for kind, name in (("log", "log(2 + Σx)"), ("root", "√(1 + Σx²)")):
        pde, source, reference = reaction_diffusion(kind)
        for label, groups in (("TT", None), ("TT-C", [[0, 1], [2, 3]])):
            G, seconds = timed(tn.learn, pde, [source], 1e-4, method=tn.Galerkin(groups=groups))
            u, each = timed(G, source)
            row(
                f"reaction-diffusion, d=4, {name}, {label}",
                "1e-04",
                distance(u, *reference),
                seconds,
                each,
            )


def training():
    header("Model", "Error", "Seconds")
    problem = tn.problems.bubble()
    for boundary in ("exact", "penalty"):
        model = tn.DecGreenNetTT(problem.pde, trunk=[16, 16], boundary=boundary)
        _, seconds = timed(tn.train, model, problem.pde, [problem.source])
        error = problem.errors(partial(model, source=problem.source))[1]
        row(f"bubble, dense trunk [16, 16], Gauss-Newton, {boundary} boundary", error, seconds)
    layers = thin_layers(1e-4)
    for hidden in (False, True):
        model = tn.DecGreenNetTT(layers.pde, hidden=[16])
        method = tn.Training(tn.Alternating(1e-8, hidden))
        _, seconds = timed(tn.train, model, layers.pde, [1], method=method)
        name = f"layers of width 0.01, 16 units, hidden layer {'trained' if hidden else 'frozen'}"
        row(name, true_error(model.function(1), layers.exact), seconds)


if __name__ == "__main__":
    header("Job", "tol", "Error", "Seconds to learn", "Seconds a source")
    for job in (paper, families, ridges, coefficients, training):
        if wanted(job.__name__):
            job()
