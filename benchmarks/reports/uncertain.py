"""Fits, and PDEs with random coefficients: errors against independent references, and times."""

import numpy as np
import skfem
import sympy as sp
import torch

import tnpde as tn
from benchmarks.catalogue import uncertain
from benchmarks.catalogue.uncertain import field_error
from benchmarks.reports.figures import panels, save
from benchmarks.reports.table import header, row, timed, wanted


def fits():
    header("Fit", "Model", "Error", "Evaluations", "Seconds")
    box = tn.Box([(0, 1)] * 10)
    for model in ("train", "tree"):
        u, seconds = timed(
            tn.fit, lambda p: 1 / (1 + p.sum(1)), box, method=tn.NaturalGradient(model)
        )
        error = uncertain.sampled_error(u, 1 / (1 + sp.Add(*box.x)), box)
        row("1/(1 + Σx), d = 10", model, error, u.evaluations, seconds)
    parameters, expression, *exact = uncertain.ishigami()
    black_box = sp.lambdify(parameters.symbols, expression)
    u, seconds = timed(tn.fit, lambda p: black_box(*p.numpy().T), parameters)
    row(
        "Ishigami's Sobol indices",
        "train",
        abs(torch.stack(u.sobol()).numpy() - exact).max(),
        u.evaluations,
        seconds,
    )


def galerkin():
    header(
        "Diffusion",
        "tol",
        "Field error",
        "Estimate",
        "Mean of ∫u",
        "Variance of ∫u",
        "Rank",
        "Seconds",
    )
    for build, count, tol in (
        (uncertain.affine, 20, 1e-4),
        (uncertain.lognormal, 10, 1e-4),
        (uncertain.affine, 100, 1e-3),
        (uncertain.inclusions, 8, 1e-3),
    ):
        pde, diffusion = build(count)
        u, seconds = timed(tn.solve, pde, 1, tol)
        total, moments = u.integrate(pde.domain.x), ["", ""]
        if tol == 1e-4:
            found = np.array([float(total.mean()), float(total.variance())])
            moments = abs(found / uncertain.MOMENTS[build.__name__] - 1)
        mesh = skfem.MeshTri.init_lshaped().refined(5) if isinstance(pde.domain, tn.Mesh) else None
        error = field_error(u, pde, diffusion, mesh)
        row(
            f"{build.__name__}, {count}",
            tol,
            error,
            u.error_estimate,
            *moments,
            max(u.ranks),
            seconds,
        )


def energy():
    header("Sampled energy", "Field error", "Estimate", "Steps", "Seconds")
    (figure, axes), (pde, diffusion) = panels(1), uncertain.affine()
    for label, options in {
        "train": {},
        "tree": {"model": "tree"},
        "train, plain sampling": {"sampling": "plain"},
        "train, SGD": {"projection": "sgd", "sampling": "plain"},
    }.items():

        def solve(options=options):
            try:
                return tn.solve(pde, 1, 1e-3, method=tn.NaturalGradient(time_limit=100, **options))
            except tn.AccuracyError as error:
                return error.best

        u, seconds = timed(solve)
        steps, errors = zip(*list(u.history.validation.items())[1:], strict=True)
        axes.loglog([u.history.seconds[step - 1] for step in steps], errors, "o-", label=label)
        row(label, field_error(u, pde, diffusion), u.error_estimate, len(u.history), seconds)
    axes.set(xlabel="seconds of descent", ylabel="estimated field error")
    save(figure, "energy")


if __name__ == "__main__":
    for job in (fits, galerkin, energy):
        if wanted(job.__name__):
            job()
