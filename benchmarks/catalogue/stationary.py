"""Public problems with known answers. Each stands for a kind of problem."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import sympy as sp
import torch
from sympy import Add, Mul, cos, exp, pi, sin

import tnpde as tn
from benchmarks.catalogue.references import error_near, manufactured, torsion, true_error


class Known(NamedTuple):
    pde: tn.PDE
    source: object
    exact: object


def cube(dim, interval=(0, 1)):
    box = tn.Box([interval] * dim)
    return box, box.x


def made(box, u, bc=None, **operator):
    """The problem that ``u`` solves, by default with its own values as Dirichlet data."""
    return Known(
        tn.PDE(box, bc=bc or tn.Dirichlet(u), **operator), manufactured(box, u, **operator), u
    )


def neighbours(x):
    return Add(*(a * b for a, b in pairwise(x)))


def constant_source(dim):
    box, _ = cube(dim)
    return Known(tn.PDE(box), 1, torsion(box))


def additive(dim, term, **options):
    box, x = cube(dim)
    return made(box, Add(*map(term, x)), **options)


def pairs():
    box, x = cube(10)
    return made(box, Add(*(a * b for a, b in zip(x[::2], x[1::2], strict=True))))


def cosines_times_sines():
    box, x = cube(20, (-1, 1))
    return made(box, Add(*(cos(pi * s) for s in x)) * Mul(*(sin(pi * s) for s in x)))


def helmholtz():
    box, (x, y, z) = cube(3, (-1, 1))
    return made(box, sin(4 * pi * x) * sin(4 * pi * y) * sin(3 * pi * z), reaction=-1)


def black_box():
    box, x = cube(10)
    u = 1 / (1 + Add(*x))
    return Known(tn.PDE(box, bc=tn.Dirichlet(u)), lambda p: -20 / (1 + p.sum(1)) ** 3, u)


def coupled_operator(x):
    return {
        "diffusion": 1 + Add(*x) / len(x),
        "advection": [1] * len(x),
        "reaction": 1 + neighbours(x),
    }


def coupled():
    box, x = cube(10)
    u = Mul(*(sin(pi * s) for s in x)) + Mul(*(4 * s * (1 - s) for s in x))
    return made(box, u, **coupled_operator(x))


def mixed_derivatives():
    box, x = cube(6)
    matrix = [[{0: 1, 1: 0.3}.get(abs(i - j), 0) for j in range(6)] for i in range(6)]
    return made(box, exp(-Add(*x) / 3) + neighbours(x), diffusion=matrix)


def plane(u, interval=(0, 1), **operator):
    box, x = cube(2, interval)
    return made(box, u(*x), **operator)


def long_and_indefinite():
    box, (x,) = cube(1, (-300, 300))
    return made(box, cos(sp.sqrt(2) * x), diffusion=sp.Rational(1, 2), reaction=-1)


def thin_layers(diffusion=1e-5):
    box, (x,) = cube(1)
    k = diffusion**-0.5
    u = 1 - (exp(-k * x) + exp(k * (x - 1))) / (1 + np.exp(-k))
    return Known(tn.PDE(box, diffusion, reaction=1), 1, u)


def two_materials():
    box, (_, y) = cube(2)
    bc = [tn.Neumann(0), (tn.Dirichlet(293.15), tn.Neumann(200))]
    u = 293.15 + sp.Piecewise((200 / 1.38 * y, y < 0.5), (100 / 1.38 + (y - 0.5) / 2, True))
    return Known(tn.PDE(box, sp.Piecewise((1.38, y < 0.5), (400, True)), bc=bc), 0, u)


def corner_jump():
    def solution(points):  # the strip's solution, reflected in x = 1
        x, y = np.asarray(points).T
        images = [(1, x + 2 * m) for m in range(8)] + [(-1, 2 * m - x) for m in range(1, 9)]
        return sum(
            2 / np.pi * sign * np.arctan2(np.sin(np.pi * y), np.sinh(np.pi * s))
            for sign, s in images
        )

    return Known(
        tn.PDE(cube(2)[0], bc=[(tn.Dirichlet(1), tn.Dirichlet(0)), tn.Dirichlet(0)]), 0, solution
    )


def channel():
    box, (_, y) = cube(2)
    return Known(tn.PDE(box, bc=[tn.Periodic(), tn.Dirichlet(0)]), 1, y * (1 - y) / 2)


def overflowing():
    return Known(
        tn.PDE(cube(1000, (0, 10))[0], reaction=1, bc=tn.Neumann(0)), 1, lambda p: np.ones(len(p))
    )


def underflowing():
    def source(points):
        square = ((points - 0.3) ** 2).sum(1)
        return (400 * 50 - 160_000 * square) * torch.exp(-200 * square)

    box, x = cube(50)
    u = exp(-200 * Add(*((s - 0.3) ** 2 for s in x)))
    return Known(tn.PDE(box, bc=tn.Dirichlet(u)), source, u)


def _boundary_layer(x, y):
    return (1 - exp(10 * (x - 1))) * (1 - exp(10 * (y - 1))) * cos(pi * (x + y))


def _wave_front(x, y):
    return sp.atan(20 * (sp.sqrt((x + 0.05) ** 2 + (y + 0.05) ** 2) - 0.7))


# name: (what builds it, the tolerance)
CATALOGUE = {
    "constant source, d=10": (lambda: constant_source(10), 1e-8),
    "constant source, d=50": (lambda: constant_source(50), 1e-8),
    "constant source, d=1000": (lambda: constant_source(1000), 1e-6),
    "sum of sines, d=5": (lambda: additive(5, lambda x: sin(pi * x / 2)), 1e-8),
    "sum of sines, d=100": (lambda: additive(100, lambda x: sin(pi * x / 2)), 1e-8),
    "sum of cosines, d=5": (lambda: additive(5, lambda x: cos(pi * x)), 1e-8),
    "harmonic pairs, d=10": (pairs, 1e-8),
    "sum of squares, d=100": (lambda: additive(100, lambda x: x**2), 1e-8),
    "cosines times sines, d=20": (cosines_times_sines, 1e-8),
    "Neumann data, d=20": (
        lambda: additive(20, lambda x: sin(pi * x), reaction=pi**2, bc=tn.Neumann(-pi)),
        1e-8,
    ),
    "Helmholtz, d=3": (helmholtz, 1e-8),
    "two frequencies, d=1": (
        lambda: additive(1, lambda x: sin(2 * pi * x) + sin(50 * pi * x) / 10),
        1e-8,
    ),
    "peak, d=2": (lambda: plane(lambda x, y: exp(-1000 * ((x - 0.5) ** 2 + (y - 0.5) ** 2))), 1e-8),
    "black box, d=10": (black_box, 1e-6),
    "coupled coefficients, d=10": (coupled, 1e-6),
    "mixed derivatives, d=6": (mixed_derivatives, 1e-6),
    "boundary layer, d=2": (
        lambda: plane(_boundary_layer, (-1, 1), diffusion=0.1, advection=[2, 1]),
        1e-6,
    ),
    "wave front, d=2": (lambda: plane(_wave_front), 1e-6),
    "long and indefinite, d=1": (long_and_indefinite, 1e-6),
    "thin layers, d=1": (thin_layers, 1e-6),
    "pure Neumann, d=1": (lambda: additive(1, lambda x: cos(2 * pi * x), bc=tn.Neumann(0)), 1e-6),
    "two materials, d=2": (two_materials, 1e-6),
    "data jump at corners, d=2": (corner_jump, 1e-4),
    "periodic channel, d=2": (channel, 1e-6),
    "norm overflows, d=1000": (overflowing, 1e-6),
    "source underflows, d=50": (underflowing, 1e-6),
}


def measured_error(name, u, exact):
    """The true error of an answer to a problem of the catalogue."""
    if "underflows" in name:
        return error_near(u, exact, centre=0.3, deviation=800**-0.5)
    return true_error(u, exact, 300 if u.box.dim >= 1000 else 4000)
