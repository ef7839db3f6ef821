"""Random problems whose sources are narrow or brief, on boxes and on meshes.

Each feature carries as much as the smooth background, so a solver that misses it is far off.
"""

import numpy as np
import sympy as sp

import tnpde as tn
from benchmarks.catalogue import heat
from benchmarks.catalogue.bricks import drawn_brick
from benchmarks.catalogue.heat import Bell, Step
from benchmarks.catalogue.quadrature import gauss
from benchmarks.catalogue.trials import stationary, tolerance, transient


def in_space(rng):
    brick = _brick(rng, [1, 2, 2, 3])
    reaction = (rng.random() < 0.3 or not brick.lowest) * brick.sides[0].rate * rng.uniform(1, 30)
    background, flat = brick.lowest + reaction, [Step()] * brick.dim
    narrowest = -4 if brick.dim == 1 else -2.5
    profiles, height, name = _spot(rng, brick, 10 ** rng.uniform(narrowest, -1.5))
    releases = [
        heat.steady(brick, flat, background, reaction),
        heat.steady(brick, profiles, background * height, reaction),
    ]
    source = background * (1 + height * brick.product(profiles))
    tol = tolerance(rng, 3, 4 if brick.meshed and brick.dim > 1 else 6)
    reference = heat.superposed(brick, releases, reaction)
    return stationary(f"{brick.label} {name}", tol, brick.pde(reaction), source, reference)


def in_time(rng):
    brick = _brick(rng, [1, 1, 2])
    end, flat = (
        10 ** rng.uniform(-1, 0) / (brick.lowest + brick.sides[0].rate),
        [Step()] * brick.dim,
    )
    narrowest = -1.3 if brick.meshed and brick.dim > 1 else -2
    profiles, height, name = _spot(rng, brick, 10 ** rng.uniform(narrowest, -1))
    middle, duration = end * rng.uniform(0.2, 0.6), end * 10 ** rng.uniform(-4, -1.3)
    moments, weights = gauss(middle + duration * np.linspace(-1, 1, 5))
    if rng.random() < 0.5:
        on = (tn.t > middle - duration) & (tn.t < middle + duration)
        pulse, name = sp.Piecewise((1, on), (0, True)), f"{name}, switched"
    else:
        pulse, name = sp.exp(-25 * ((tn.t - middle) / duration) ** 2), f"{name}, smooth pulse"
        weights = weights * np.exp(-25 * ((moments - middle) / duration) ** 2)
    height /= weights.sum()

    def reference(time):
        burst = heat.Release(profiles, time - moments, height * weights)
        return heat.superposed(brick, [heat.initial(flat, 1.0, time), burst])

    references = {time: reference(time) for time in (end, middle + duration + 0.1 * end)}
    tol = tolerance(rng, 3, 3 if brick.meshed and brick.dim > 1 else 5)
    label = f"{brick.label} {name} of {2 * duration / end:.0e}"
    source = height * pulse * brick.product(profiles)
    return transient(label, tol, brick.pde(), 1, source, references)


def _brick(rng, box_dimensions):
    meshed = rng.random() < 0.5
    return drawn_brick(rng, int(rng.choice([1, 1, 2] if meshed else box_dimensions)), meshed)


def _spot(rng, brick, width):
    """The profiles of a narrow feature, a height that gives it a mean near one, and its name."""
    centres, share = rng.uniform(0.15, 0.85, brick.dim).tolist(), rng.uniform(0.2, 1)
    if rng.random() < 0.5:
        profiles, name = [Step(c - width / 2, c + width / 2) for c in centres], "patch"
    else:
        profiles, name = [Bell(c, width / np.sqrt(2 * np.pi)) for c in centres], "bell"
    return profiles, share / width**brick.dim, f"{name} of {width:.0e}"
