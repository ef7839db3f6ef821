"""How long it takes to give up, with default settings."""

import numpy as np
import sympy as sp

import tnpde as tn
from benchmarks.catalogue.stationary import coupled_operator, cube
from benchmarks.reports.table import header, peak_gigabytes, row, timed, wanted

box, x = cube(10)
square, (p, q) = cube(2)
rng = np.random.default_rng(0)
JOBS = {
    "noise as a source, d=10": (tn.PDE(box), lambda points: rng.standard_normal(len(points)), 1e-6),
    "tol=1e-20, d=10": (tn.PDE(box), 1, 1e-20),
    "resonance, d=2": (tn.PDE(square, reaction=-2 * np.pi**2), 1, 1e-6),
    "ranks explode in the source, d=10": (
        tn.PDE(box),
        sp.sin(30 * sp.Add(*map(sp.Mul, x, x[::-1]))),
        1e-6,
    ),
    "a source that jumps on a circle, d=2": (tn.PDE(square), sp.Heaviside(0.5 - p**2 - q**2), 1e-6),
    "ranks explode in the solve, d=10, tol=1e-12": (tn.PDE(box, **coupled_operator(x)), 1, 1e-12),
}


def refusal(*problem):
    try:
        tn.solve(*problem)
    except tn.AccuracyError as error:
        return error.cause.split(". ")[0]
    raise SystemExit("A hopeless problem was solved.")


if __name__ == "__main__":
    header("Problem", "Seconds", "Peak GB so far", "Cause")
    for name in filter(wanted, JOBS):
        cause, seconds = timed(refusal, *JOBS[name])
        row(name, seconds, peak_gigabytes(), cause)
