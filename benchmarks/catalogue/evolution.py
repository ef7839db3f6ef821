"""Problems in time, eigenproblems and semilinear problems with known answers."""

from itertools import pairwise

import numpy as np
import scipy.stats
import sympy as sp

import tnpde as tn

t = tn.t


def decaying_sum(dim=10):
    """A PDE, its solution, and its source. Here the Dirichlet data move with time."""
    box = tn.Box([(0, 1)] * dim)
    u = sp.exp(-t) * sp.Add(*(sp.sin(2 * x) for x in box.x))
    return tn.PDE(box, 0.25, bc=tn.Dirichlet(u)), u, 0


def growing_gaussian(dim=20):
    box = tn.Box([(-1, 1)] * dim)
    square = sp.Add(*(x**2 for x in box.x))
    u = sp.exp(square / 2 + t)
    return tn.PDE(box, sp.Rational(1, dim), bc=tn.Neumann(u / dim)), u, -square * u / dim


def fokker_planck(dim=9):
    box, variance = tn.Box([(-10, 10)] * dim), 2 - sp.exp(-t)
    u = sp.exp(-sp.Add(*(x**2 for x in box.x)) / (2 * variance)) / (
        2 * sp.pi * variance
    ) ** sp.Rational(dim, 2)
    return tn.PDE(box, 1, [-x / 2 for x in box.x], -dim / 2), u, 0


def heated_rod():
    """A rod at zero whose end is held at 100: the PDE, and its solution by images."""
    box = tn.Box([(0, 1)])
    (x,) = box.x
    images = (
        sp.erfc((2 * m + x) / (2 * sp.sqrt(t))) - sp.erfc((2 * m + 2 - x) / (2 * sp.sqrt(t)))
        for m in range(6)
    )
    return tn.PDE(box, bc=[(tn.Dirichlet(100), tn.Dirichlet(0))]), 100 * sp.Add(*images)


def random_decay():
    """The PDE, and the mean and variance at time one of the solution that starts at one."""
    parameters = tn.Parameters([scipy.stats.uniform(-1, 2)])
    pde = tn.PDE(
        tn.Box([(0, 1)]), reaction=parameters.x[0] ** 2, bc=tn.Neumann(), parameters=parameters
    )
    return pde, 0.74682413281, 0.04039772131


def oscillators(dim, width=7):
    """A chain of coupled oscillators, and its lowest eigenvalue on the whole space."""
    box = tn.Box([(-width, width)] * dim)
    x = box.x
    potential = sp.Add(*(own**2 for own in x), *(-a * b for a, b in pairwise(x)))
    return tn.PDE(box, reaction=potential), np.sqrt(
        1 - np.cos(np.arange(1, dim + 1) * np.pi / (dim + 1))
    ).sum()


def henon_heiles():
    box = tn.Box([(-6, 6)] * 2)
    x, y = box.x
    pde = tn.PDE(box, reaction=x**2 + y**2 + x * (y**2 - x**2 / 3) / (2 * sp.sqrt(5)))
    return pde, 2 * np.array([0.998594773, 1.990076760, 1.990076760, 2.956242990])


def semilinear(u, box, nonlinearity):
    """The PDE and the source that have a given solution."""
    laplacian = sp.Add(*(u.diff(x, 2) for x in box.x))
    return tn.PDE(box, bc=tn.Dirichlet(u), nonlinearity=nonlinearity), nonlinearity(u) - laplacian


def allen_cahn(dim=10):
    box = tn.Box([(0, 1)] * dim)
    u = sp.Mul(*(sp.sin(sp.pi * x) for x in box.x)) + sp.Add(*box.x) / dim
    return *semilinear(u, box, lambda v: v**3 - v), u


def bratu(strength, branch=0):
    """The PDE, and below the fold its solution on the lower or the upper branch."""
    box = tn.Box([(0, 1)])
    pde, z = tn.PDE(box, nonlinearity=lambda u: -strength * sp.exp(u)), sp.Symbol("z")
    if strength > 3.5138:
        return pde, None
    z = sp.nsolve(
        z - sp.sqrt(2 * strength) * sp.cosh(z / 4), [(0, 4.8), (4.8, 40)][branch], solver="bisect"
    )
    return pde, -2 * sp.log(sp.cosh((box.x[0] - 0.5) * z / 2) / sp.cosh(z / 4))


def basket(assets=5, correlation=0.3, rate=0.05, width=1.2):
    """A put on the geometric mean of correlated assets, in their log prices: the PDE in the time to
    expiry, the payoff, and the closed form for the price at the money a year before."""
    box, volatilities = tn.Box([(-width, width)] * assets), np.linspace(0.2, 0.3, assets)
    covariance = np.outer(volatilities, volatilities) * (
        correlation + (1 - correlation) * np.eye(assets)
    )
    drifts = rate - volatilities**2 / 2
    pde = tn.PDE(box, covariance / 2, -drifts, rate, tn.Neumann())
    mean, deviation = drifts.mean(), np.sqrt(covariance.mean())
    cdf = scipy.stats.norm.cdf
    price = cdf(-mean / deviation) - np.exp(mean + deviation**2 / 2) * cdf(
        -mean / deviation - deviation
    )
    return pde, sp.Max(1 - sp.exp(sp.Add(*box.x) / assets), 0), np.exp(-rate) * price
