"""Random problems in 30 to 1,000 dimensions, where L2 says little about a point or an integral."""

import numpy as np
import sympy as sp

import tnpde as tn
from benchmarks.catalogue import heat
from benchmarks.catalogue.bricks import Brick, Side
from benchmarks.catalogue.heat import Bell, Step
from benchmarks.catalogue.trials import stationary, tolerance, transient

DIMENSIONS = [30, 30, 50, 50, 100, 100, 100, 200, 300, 1000]


def torsion(rng):
    brick = _brick(rng, 1.0)
    reaction = (rng.random() < 0.5 or not brick.lowest) * brick.dim * 10 ** rng.uniform(-1, 2)
    boundary = 10 ** rng.uniform(-5, -2) * (rng.random() < 0.3)
    release = heat.steady(brick, [Step()] * len(brick.sides), 1.0, reaction)
    reference = heat.superposed(brick, [release], reaction, boundary)
    label = brick.label + " reaction" * bool(reaction) + " boundary data" * bool(boundary)
    pde = brick.pde(reaction, boundary)
    return stationary(label, tolerance(rng, 3, 8), pde, 1 + reaction * boundary, reference)


def gaussian_source(rng):
    brick, mixture, source, label = _mixture(rng)
    reaction = (rng.random() < 0.5 or not brick.lowest) * brick.dim * 10 ** rng.uniform(-1, 1)
    releases = [heat.steady(brick, profiles, height, reaction) for profiles, height in mixture]
    reference = heat.superposed(brick, releases, reaction)
    return stationary(label, tolerance(rng, 3, 7), brick.pde(reaction), source, reference)


def heat_flow(rng):
    """The times are such that the norm falls by a few digits at most."""
    if rng.random() < 0.25:
        brick = _brick(rng, 1.0)
        mixture, start, label = [([Step()] * len(brick.sides), 1.0)], 1, f"{brick.label} from one"
        end = 10 ** rng.uniform(-1.5, 0) / brick.dim**2
    else:
        brick, mixture, start, label = _mixture(rng)
        end = 10 ** rng.uniform(-1.5, 0) / brick.dim
    growth = rng.uniform(0.2, 1) / end if rng.random() < 0.3 and brick.dim <= 100 else 0

    def reference(time):
        age = time + growth * time**2 / 2
        return heat.superposed(brick, [heat.initial(*part, age) for part in mixture])

    references = {time: reference(time) for time in (end, end * rng.uniform(0.1, 0.8))}
    pde, label = brick.pde(factor=1 + growth * tn.t), label + " diffusion in time" * bool(growth)
    return transient(label, tolerance(rng, 3, 6), pde, start, 0, references)


def coupled(rng):
    """A Gaussian that the walls do not feel: made the solution of an operator with coupled axes,
    or as the density of an Ornstein-Uhlenbeck process."""
    dim, length, deviation = int(rng.choice([30, 30, 40, 60])), 6.0, 0.4
    brick, tol = Brick([Side(tuple(range(dim)), "DD", length)]), tolerance(rng, 3, 5)
    box, kind = brick.domain, rng.choice(["reaction", "diffusion", "Ornstein-Uhlenbeck"])
    offsets, label = [x - length / 2 for x in box.x], f"{brick.label} {kind}"
    u = brick.product([Bell(0.5, deviation / length)])

    def reference(width):
        release = heat.initial([Bell(0.5, width / length)], (deviation / width) ** dim)
        return heat.superposed(brick, [release])

    if kind == "Ornstein-Uhlenbeck":
        limit, end = (deviation * rng.uniform(0.7, 0.95)) ** 2, 10 ** rng.uniform(-1.5, -0.5)
        width = np.sqrt(limit + (deviation**2 - limit) * np.exp(-2 * end))
        pde = tn.PDE(box, limit, [-s for s in offsets], -dim)
        return transient(label, tol, pde, u, 0, {end: reference(width)})
    slope, reaction = rng.uniform(0.2, 1) / dim, 0
    if kind == "reaction":
        neighbours = sp.Add(*(x * y for x, y in zip(box.x[:-1], box.x[1:], strict=True)))
        slope, reaction = 0, rng.uniform(0.1, 1) * neighbours
    diffusion = 1 + slope * sp.Add(*box.x)
    curvature = dim / deviation**2 - sp.Add(*(s**2 for s in offsets)) / deviation**4
    source = (diffusion * curvature + slope * sp.Add(*offsets) / deviation**2 + reaction) * u
    pde = tn.PDE(box, diffusion, reaction=reaction)
    return stationary(label, tol, pde, source, reference(deviation))


def _brick(rng, length):
    """One to three kinds of axes, shuffled."""
    dim, count = int(rng.choice(DIMENSIONS)), int(rng.choice([1, 1, 2, 3]))
    groups = np.array_split(rng.permutation(dim), count)
    ends = rng.choice(["DD", "DD", "DD", "DN", "NN"], count)
    ends[0] = "DD" if length == 1 else ends[0]  # or a constant would be the solution
    diffusions = 10 ** rng.uniform(-0.5, 0.5, count) if count > 1 else [1.0]
    parts = zip(groups, ends, diffusions, strict=True)
    return Brick([Side(tuple(axes.tolist()), str(e), length, float(a)) for axes, e, a in parts])


def _mixture(rng):
    """A brick; the profiles and height of each of some normal densities; their sum; its label.

    Deviations near ``1/√(2π)`` keep both a density and its integral within floating point.
    """
    length = rng.uniform(3, 7)
    brick, count, mixture = _brick(rng, length), int(rng.choice([1, 2, 2, 3])), []
    count = min(count, max(1, 600 // brick.dim))  # SymPy takes seconds for a thousand terms
    for share in rng.dirichlet([4] * count):
        deviation = np.exp(rng.uniform(-1, 1) * min(0.3, 30 / brick.dim)) / np.sqrt(2 * np.pi)
        profiles = [Bell(rng.uniform(0.35, 0.65), deviation / length) for _ in brick.sides]
        mixture.append((profiles, share / (np.sqrt(2 * np.pi) * deviation) ** brick.dim))
    density = sp.Add(*(brick.product(profiles, height) for profiles, height in mixture))
    return brick, mixture, density, f"{brick.label} mixture of {count}"
