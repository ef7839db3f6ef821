"""Time, eigenvalues and semilinear problems: errors against closed forms, and times."""

import numpy as np
import sympy as sp

import tnpde as tn
from benchmarks.catalogue import evolution
from benchmarks.catalogue.references import error_near, true_error
from benchmarks.reports.table import header, row, timed, wanted

t = tn.t


def in_time(problem, tol, times=(1, 0.37), measure=lambda u, exact, time: true_error(u, exact)):
    pde, exact, *source = problem
    initial = exact.subs(t, 0) if source else 0

    def work():
        trajectory = tn.evolve(pde, initial, times[0], *source, tol=tol)
        return list(map(trajectory.at, times))

    states, seconds = timed(work)
    errors = (measure(u, exact.subs(t, time), time) for u, time in zip(states, times, strict=True))
    return tol, max(errors), seconds


def near_the_origin(u, exact, time):
    return error_near(u, exact, 0, (1 - np.exp(-time) / 2) ** 0.5)


def random_decay():
    pde, *exact = evolution.random_decay()
    u, seconds = timed(lambda: tn.evolve(pde, 1, 1).at(1))
    found = np.array([own([[0.5]]).item() for own in (u.mean(), u.variance())])
    return 1e-6, abs(found / exact - 1).max(), seconds


def basket():
    pde, payoff, price = evolution.basket()
    u, seconds = timed(lambda: tn.evolve(pde, payoff, 1, tol=1e-3).at(1))
    return 1e-3, abs(u([[0] * 5]).item() / price - 1), seconds


def spectrum(pde, exact, tol=1e-6):
    (values, _), seconds = timed(tn.eigs, pde, np.size(exact), tol)
    return tol, abs(values.numpy() - exact).max(), seconds


def steady(pde, source, exact, tol):
    u, seconds = timed(tn.solve, pde, source, tol)
    return tol, true_error(u, exact), seconds


LINE = tn.Box([(0, 1)])
WAVE = sp.sin(2 * sp.pi * LINE.x[0])
JOBS = {
    "moving Dirichlet data, d = 10": lambda: in_time(evolution.decaying_sum(), 1e-8),
    "moving Neumann data, d = 20": lambda: in_time(evolution.growing_gaussian(), 1e-6),
    "a cold rod with one hot end": lambda: in_time(evolution.heated_rod(), 1e-8, (0.1, 0.001)),
    "Fokker-Planck, d = 9": lambda: in_time(
        evolution.fokker_planck(), 1e-6, measure=near_the_origin
    ),
    "a random rate of decay: mean and variance": random_decay,
    "a basket put on 5 assets: its price": basket,
    "Laplacian, d = 20, 21 eigenvalues": lambda: spectrum(
        tn.PDE(tn.Box([(0, 1)] * 20)), np.pi**2 * np.array([20] + [23] * 20)
    ),
    "Hénon-Heiles, 4 eigenvalues": lambda: spectrum(*evolution.henon_heiles()),
    "10 coupled oscillators": lambda: spectrum(*evolution.oscillators(10)),
    "64 coupled oscillators on (-10, 10)": lambda: spectrum(*evolution.oscillators(64, 10), 1e-3),
    "N = u², d = 1": lambda: steady(*evolution.semilinear(WAVE, LINE, lambda u: u**2), WAVE, 1e-8),
    "Bratu": lambda: steady(evolution.bratu(1)[0], 0, evolution.bratu(1)[1], 1e-8),
    "Allen-Cahn, d = 10": lambda: steady(*evolution.allen_cahn(), 1e-6),
}

if __name__ == "__main__":
    header("Problem", "tol", "Error", "Seconds")
    for name, job in JOBS.items():
        if wanted(name):
            row(name, *job())
