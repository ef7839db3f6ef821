"""Random targets for ``tn.fit``: expressions with narrow peaks, callables, and data."""

import numpy as np
import sympy as sp
from numpy.polynomial import Legendre

import tnpde as tn
from benchmarks.catalogue.closed_forms import closed_form
from benchmarks.catalogue.quadrature import graded, grid_sample
from benchmarks.catalogue.references import numeric
from benchmarks.catalogue.trials import Reference, Trial, tolerance


def peaked_expression(rng):
    """A plane with a Gaussian on it, which may be oblique to the axes."""
    dim, width = int(rng.choice([1, 2, 2, 2, 3])), 10 ** rng.uniform(-3, -1.7)
    box, centre = tn.Box([(0, 1)] * dim), rng.uniform(0.25, 0.75, dim)
    height, slope = 10 ** rng.uniform(0.5, 2), rng.uniform(0, 1)
    correlation = rng.uniform(-0.5, 0.5) if dim > 1 and rng.random() < 0.5 else 0
    z = [x - c for x, c in zip(box.x, centre.tolist(), strict=True)]
    form = sp.Add(*(s**2 for s in z)) + 2 * correlation * z[0] * z[-1]
    target = 1 + slope * box.x[-1] + height * sp.exp(-form / (2 * width**2))
    volume = (np.sqrt(2 * np.pi) * width) ** dim / np.sqrt(1 - correlation**2)

    exact, rules = numeric(target, box), [graded([(c, width / 2)], panels=4) for c in centre]
    indices, weights = grid_sample([w for _, w in rules], 8000, rng)
    points = np.transpose([nodes[i] for (nodes, _), i in zip(rules, indices.T, strict=True)])
    places = {"peak": centre, "centre": np.full(dim, 0.5)}
    probes = {name: (point, exact(point[None])[0]) for name, point in places.items()}
    integral = 1 + slope / 2 + height * volume
    reference = Reference(points, np.sqrt(weights), exact(points), probes, integral, integral)
    tol = tolerance(rng, 3, 5)

    def run(time_limit):  # a method would carry the limit, but would also have the target sampled
        yield tn.fit(target, box, tol), reference

    return Trial(f"d={dim} peak of {width:.0e}" + " oblique" * bool(correlation), tol, run)


def callable_target(rng):
    box = tn.Box([(0, 1)] * int(rng.choice([1, 2, 2, 3, 4, 5])))
    name, target = _smooth(rng, box, 5)
    return _sampled(name, tolerance(rng, 3, 6), numeric(target, box), target, box)


def scattered_data(rng):
    box = tn.Box([(0, 1)] * int(rng.choice([1, 2, 2, 3])))
    name, target = _smooth(rng, box, 3)
    points = rng.random((int(rng.integers(300, 800)) * box.dim, box.dim))
    data = points, numeric(target, box)(points)
    return _sampled(f"{name}, {len(points)} data", tolerance(rng, 2, 4), data, target, box)


def gridded_data(rng):
    """A front on an even grid. It is well-conditioned if a polynomial of degree ``2√n``, up to
    which least squares on ``n`` even nodes is stable, is within a tenth of ``tol``."""
    dim = int(rng.choice([1, 2, 2, 2, 3]))
    box, tol = tn.Box([(0, 1)] * dim), tolerance(rng, 2, 4)
    nodes = np.linspace(0, 1, rng.integers(*{1: (20, 200), 2: (15, 50), 3: (9, 15)}[dim]))
    steepness, position = 10 ** rng.uniform(-0.2, 1.1), rng.uniform(0.3, 0.7)
    target = sp.tanh(steepness * (box.x[0] - position)) + sp.Add(*box.x[1:])
    points = np.stack(np.meshgrid(*[nodes] * dim), -1).reshape(-1, dim)

    fine = np.linspace(0, 1, 1001)
    given, front = (np.tanh(steepness * (s - position)) for s in (nodes, fine))
    polynomial = Legendre.fit(nodes, given, int(2 * np.sqrt(len(nodes))))
    resolved = np.linalg.norm(polynomial(fine) - front) <= tol / 10 * np.linalg.norm(front)
    label = f"front of slope {steepness:.1f}, {len(nodes)} nodes an axis"
    trial = _sampled(label, tol, (points, numeric(target, box)(points)), target, box)
    return trial._replace(well_conditioned=bool(resolved))


def _sampled(label, tol, given, target, box):
    def run(time_limit):
        method = None if time_limit is None else tn.NaturalGradient(time_limit=time_limit)
        yield tn.fit(given, box, tol, method=method), closed_form(target, box)

    return Trial(f"d={box.dim} {label}", tol, run)


def _smooth(rng, box, kinds):
    """One of the first ``kinds`` of some families, of which four are Genz's."""
    line = sp.Add(*(rng.uniform(0.2, 1) * x for x in box.x))

    def offsets():
        return [x - rng.uniform(0.2, 0.8) for x in box.x]

    def bell(sharpness):
        return sp.Mul(*(sp.exp(-sharpness * s**2) for s in offsets()))

    families = {
        "oscillatory": lambda: sp.cos(rng.uniform(0, 6) + 3 * line),
        "corner peak": lambda: 1 / (1 + line) ** 2,
        "Gaussian": lambda: bell(rng.uniform(1, 5)),
        "product peak": lambda: sp.Mul(*(1 / (1 + rng.uniform(1, 9) * s**2) for s in offsets())),
        "two bells": lambda: bell(rng.uniform(10, 50) / box.dim) + bell(rng.uniform(5, 10)),
    }
    name = list(families)[rng.integers(kinds)]
    return name, families[name]()
