"""The mean and variance of ∫u for affine random diffusion: tnpde, Sobol points, a sparse grid.

The peers solve in space by a spectral Galerkin method with precomputed matrices. Each is run with
several degrees and budgets, and only its best runs are drawn.
"""

import math
from functools import cache, reduce
from itertools import product

import numpy as np
import scipy.linalg
import scipy.stats
from numpy.polynomial import legendre

import tnpde as tn
from benchmarks.catalogue import uncertain
from benchmarks.reports.figures import front, panels, save
from benchmarks.reports.table import header, row, timed

COUNT, EXACT = 20, np.array(uncertain.MOMENTS["affine"])


def spectral(size):
    """The map from parameters to ∫u, with that many functions on each axis."""
    t, w = legendre.leggauss(size + 30)
    shapes = (np.eye(size + 2, size) - np.eye(size + 2, size, -2)) / np.sqrt(
        4 * np.arange(size) + 6
    )
    values, slopes = legendre.legval(t, shapes), 2 * legendre.legval(t, legendre.legder(shapes))

    def axis(waves):
        weights = w / 2 * np.cos(np.pi * waves * (t + 1))
        return values * weights @ values.T, slopes * weights @ slopes.T

    def matrix(first, second):
        (m1, k1), (m2, k2) = axis(first), axis(second)
        # Every mode is even about the centre, and so is the solution.
        even = np.s_[::2, ::2]
        return np.kron(k1[even], m2[even]) + np.kron(m1[even], k2[even])

    pairs = [(b, k - b) for k in range(6) for b in range(k + 1)]
    matrices = np.array([matrix(*pair).ravel() for pair in pairs]).T
    scales, load = 0.547 / np.arange(1, COUNT + 1) ** 2, np.kron(*[(values @ w / 2)[::2]] * 2)

    def integral(y):
        # All in SciPy's BLAS: NumPy has its own, and their threads would fight over the cores.
        summed = scipy.linalg.blas.dgemv(1.0, matrices, np.r_[1, scales * y])
        factor = scipy.linalg.cho_factor(summed.reshape(len(load), -1), check_finite=False)
        return load @ scipy.linalg.cho_solve(factor, load, check_finite=False)

    return integral


def sobol(size, budget):
    integral, points = spectral(size), scipy.stats.qmc.Sobol(COUNT, rng=0).random(budget)
    values = np.array([integral(2 * y - 1) for y in points])
    return values.mean(), values.var()


def sparse_grid(size, budget):
    """Dimension-adaptive Smolyak quadrature on Gauss rules."""
    integral = spectral(size)
    solve, centre = cache(lambda y: integral(np.array(y))), integral(np.zeros(COUNT))

    @cache
    def tensor(index):
        nodes, weights = zip(*(legendre.leggauss(k + 1) for k in index), strict=True)
        values = np.array([solve(y) for y in product(*nodes)]) - centre
        return np.array([values, values**2]) @ reduce(
            np.kron, [own / 2 for own in weights if len(own) > 1], np.ones(1)
        )

    def surplus(index):
        lower = product(*({k, max(k - 1, 0)} for k in index))
        return sum((-1) ** (sum(index) - sum(own)) * tensor(own) for own in lower)

    def moved(index, axis, step):
        return (*index[:axis], index[axis] + step, *index[axis + 1 :])

    active, old, total = {(0,) * COUNT: math.inf}, set(), np.zeros(2)
    while solve.cache_info().currsize < budget:
        old.add(index := max(active, key=active.get))
        del active[index]
        for new in (moved(index, axis, 1) for axis in range(COUNT)):
            if all(moved(new, axis, -1) in old for axis in range(COUNT) if new[axis]):
                total += (change := surplus(new))
                active[new] = (abs(change) / EXACT).max() / np.prod(np.add(new, 1))
    return centre + total[0], total[1] - total[0] ** 2


def ours(tol):
    total = tn.solve(uncertain.affine()[0], 1, tol).integrate(uncertain.SQUARE.x)
    return float(total.mean()), float(total.variance())


def main():
    figure, both = panels(2)
    header("Method", "Settings", "Seconds", "Error of the mean", "Error of the variance")
    for name, method, settings in (
        ("tnpde", ours, [(tol,) for tol in (1e-1, 1e-2, 1e-3, 1e-4)]),
        ("Sobol points", sobol, product((16, 24), (2**8, 2**11, 2**14, 2**16))),
        ("sparse grid", sparse_grid, product((16, 24), (100, 1000, 8000, 30_000))),
    ):
        runs = []
        for own in settings:
            moments, seconds = timed(method, *own)
            runs.append((seconds, *abs(moments / EXACT - 1)))
            row(name, own, *runs[-1])
        for k, axes in enumerate(both, 1):
            front(axes, [(run[0], run[k]) for run in runs], name)
    for axes, name, digits in zip(both, ("mean", "variance"), (1.4e-9, 1.3e-6), strict=True):
        axes.axhline(digits, color="black", linestyle=":", label="digits of the reference")
        axes.set(xlabel="seconds", ylabel=f"relative error of the {name}")
    save(figure, "moments")


if __name__ == "__main__":
    main()
