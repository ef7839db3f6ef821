"""``solve`` and ``green`` with default settings, against independent references."""

import numpy as np

import tnpde as tn
from benchmarks.catalogue.comparisons import COMPARISONS, against_finite_elements
from benchmarks.catalogue.families import waves
from benchmarks.catalogue.references import cube_kernel, product_error
from benchmarks.catalogue.stationary import CATALOGUE, coupled_operator, cube, measured_error
from benchmarks.reports.table import header, peak_gigabytes, row, timed, wanted


def catalogue():
    header("Problem", "tol", "Error", "Estimate", "Seconds")
    for name in filter(wanted, CATALOGUE):
        build, tol = CATALOGUE[name]
        problem = build()
        u, seconds = timed(tn.solve, problem.pde, problem.source, tol)
        row(name, f"{tol:.0e}", measured_error(name, u, problem.exact), u.error_estimate, seconds)
    print(f"\npeak memory of the process: {peak_gigabytes():.2f} GB")


def no_closed_form():
    header("Problem", "tol", "Distance", "Seconds")
    for name, comparison in COMPARISONS.items():
        pde = tn.PDE(comparison.box, **comparison.operator)
        u, seconds = timed(tn.solve, pde, comparison.source, comparison.tol)
        row(name, f"{comparison.tol:.0e}", against_finite_elements(u, comparison), seconds)
    box, x = cube(10)
    (u, seconds), (tight, longer) = (
        timed(tn.solve, tn.PDE(box, **coupled_operator(x)), 1, tol) for tol in (1e-4, 3e-6)
    )
    name = f"d=10, coupled coefficients and g = 1, against tol=3e-6 ({longer:.0f} s)"
    row(name, "1e-04", float((u - tight).norm() / tight.norm()), seconds)


def many_sources():
    box, rng = cube(20)[0], np.random.default_rng(0)
    G = tn.green(tn.PDE(box), tol=1e-8)
    refining = timed(G, [waves(box, rng)[0] for _ in range(5)])[1]
    sources, shapes = zip(*(waves(box, rng) for _ in range(100)), strict=True)
    solutions, seconds = zip(*(timed(G, source) for source in sources), strict=True)
    worst = max(map(product_error, solutions, shapes))
    header("Seconds for five sources", "Then mean ms", "Median ms", "Largest error of 100")
    row(refining, 1e3 * np.mean(seconds), 1e3 * np.median(seconds), worst)


def kernel():
    x, y = np.random.default_rng(0).random((2, 400, 3))
    y[:200, 1:] = x[:200, 1:]
    apart = np.linalg.norm(x - y, axis=1) >= 0.2
    values, seconds = timed(tn.green(tn.PDE(cube(3)[0])).kernel, x[apart], y[apart])
    worst = abs(values.numpy() / cube_kernel(x[apart], y[apart]) - 1).max()
    header("Kernel pairs", "Along one axis", "Seconds", "Largest error")
    row(apart.sum(), apart[:200].sum(), seconds, worst)


if __name__ == "__main__":
    catalogue()
    for job in (no_closed_form, many_sources, kernel):
        if wanted(job.__name__):
            job()
