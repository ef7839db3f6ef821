"""Random problems with known solutions, to check that ``tol`` holds."""

from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.stats as stats
import sympy as sp

import tnpde as tn
from benchmarks.catalogue.bricks import Brick, Side
from benchmarks.catalogue.closed_forms import closed_form
from benchmarks.catalogue.heat import Step, steady, superposed
from benchmarks.catalogue.references import flux, manufactured, numeric, torsion, true_error
from benchmarks.catalogue.trials import Reference, eigenproblem, stationary, transient


class Case(NamedTuple):
    pde: tn.PDE
    source: object
    exact: object
    tol: float
    label: str
    times: tuple = ()
    periodic: tuple = ()
    laws: tuple = ()
    reference: object = None  # builds the Reference, where ``exact`` is not an expression


KINDS = ("linear", "random", "time", "semilinear", "eigen")


def checked(case, **options):
    """The result's estimate and its true error, at whichever time that is largest."""
    if case.source is None:
        (values, ground), k = case.exact, len(case.exact[0])
        found, functions = tn.eigs(case.pde, k, case.tol, **options)
        first = functions[0] * (1 / functions[0](ground[0]).item())
        error = max(
            true_error(first, ground[1]), abs(found.numpy() - values).max() / np.ptp(values)
        )
        return functions[0].error_estimate, error
    if case.times:
        initial = case.exact.subs(tn.t, 0)
        trajectory = tn.evolve(case.pde, initial, case.times[0], case.source, case.tol, **options)
        pairs = ((trajectory.at(time), case.exact.subs(tn.t, time)) for time in case.times)
        return max(
            ((u.error_estimate, true_error(u, exact)) for u, exact in pairs),
            key=lambda pair: pair[1],
        )
    u = tn.solve(case.pde, case.source, case.tol, **options)
    return u.error_estimate, true_error(u, case.exact)


def generated(seed, family="linear"):
    """A problem whose dimension, scales, coefficients, conditions and tolerance are all drawn."""
    rng, linear = np.random.default_rng(seed), family == "linear"
    if family == "eigen":
        return _oscillators(rng)
    dim = int(rng.choice([1, 2, 2, 2, 3, 3, 4, 5, 6, 8, 12, 20] if linear else [1, 1, 2, 2, 3, 4]))
    length, amplitude, stiffness = (
        10 ** rng.uniform(-8, 8) if rng.random() < 0.5 else 1.0 for _ in range(3)
    )
    lengths = length * 10 ** rng.uniform(-0.5, 0.5, dim)
    lows = lengths * rng.uniform(-2, 1, dim)
    box = tn.Box(list(zip(lows, lows + lengths, strict=True)))
    tol = 10.0 ** -int(rng.integers(3, 10 if linear else 8))
    rate = stiffness / length**2
    if (
        rng.random() < 0.15 and linear
    ):  # singular at every edge, and not of low rank by construction
        diffusion = stiffness * 10 ** rng.uniform(-1, 1, dim)
        reaction = rate * 10 ** rng.uniform(-1, 6) * (rng.random() < 0.6)
        solution = torsion(box, diffusion, reaction)
        pde = tn.PDE(box, list(diffusion), reaction=reaction)
        case = Case(pde, amplitude, lambda p: amplitude * solution(p), tol, f"d={dim} torsion")
        return case._replace(reference=partial(_torsion, box, diffusion, reaction, amplitude))

    unit = [(x - a) / b for x, a, b in zip(box.x, lows, lengths, strict=True)]
    kinds = (
        rng.choice(list("DDDNRMP"), dim) if rng.random() < 0.7 else [rng.choice(list("DNR"))] * dim
    )
    # On a periodic axis, everything depends on a periodic coordinate.
    z = [
        (1 + sp.sin(2 * sp.pi * s + 1)) / 2 if k == "P" else s
        for s, k in zip(unit, kinds, strict=True)
    ]
    shape, u = _solution(rng, z)
    u = amplitude * u
    operator, diffusion = _diffusion(rng, z, stiffness)
    speed = stiffness / length * 10 ** rng.uniform(-0.5, 2 if dim <= 3 else 1)
    advection = [speed * rng.uniform(-1, 1) * (1 + int(rng.random() < 0.3) * s) for s in z]
    advection = advection if rng.random() < 0.35 else None
    reaction = (
        rate
        * 10 ** rng.uniform(-1, 3)
        * [1, 1 + sp.Add(*z) / dim, 1 + z[0] * z[-1]][rng.integers(3)]
    )
    if "D" in kinds and rng.random() < 0.5:
        reaction = 0 if rng.random() < 0.6 else -rate * rng.uniform(1, 60)

    extras, times, extra_source, laws = {}, (), 0, ()
    if not linear and sp.sympify(reaction).is_negative:
        reaction = -reaction  # so that the solution is stable, and the only one
    if family == "random":
        laws = [stats.uniform(-1, 2), stats.norm(), stats.beta(2, 0.7), stats.gamma(3, scale=0.3)]
        laws = [laws[k] for k in rng.integers(4, size=2)]
        extras["parameters"] = tn.Parameters(laws)
        a, b = extras["parameters"].symbols
        u = u * sp.cos(a * z[0] / 2) + amplitude * b * z[-1]
        diffusion = np.multiply(diffusion, 1.5 + sp.sin(a + b) * z[0])
        diffusion = diffusion.tolist() if isinstance(diffusion, np.ndarray) else diffusion
    elif family == "time":
        end = 10 ** rng.uniform(-2, 0.5) / rate
        s, times = tn.t / end, (end, end * rng.uniform(0.1, 1), end * 10 ** rng.uniform(-3, -1))
        u = u * sp.exp(rng.uniform(-8, 3) * s) + amplitude * sp.sin(rng.uniform(1, 9) * s) * (
            1 + z[0] * s
        )
        reaction, extra_source = reaction * (1 + int(rng.integers(2)) * s), u.diff(tn.t)
    elif family == "semilinear":
        curve = [lambda v: v**3, sp.atan, lambda v: sp.exp(v / 4)][rng.integers(3)]
        strength = rate * amplitude * 10 ** rng.uniform(-1, 1.5)
        extras["nonlinearity"] = lambda v: strength * curve(v / amplitude)
        extra_source = extras["nonlinearity"](u)

    def condition(kind, axis, side):
        outward = (2 * side - 1) * flux(box, u, diffusion, axis)
        alpha = stiffness / length * rng.uniform(0.3, 5)
        return {
            "D": tn.Dirichlet(u),
            "N": tn.Neumann(outward),
            "R": tn.Robin(alpha, outward + alpha * u),
        }[kind]

    def pair(kind, axis):
        ends = rng.permutation(list("DNR"))[:2] if kind == "M" else [kind] * 2
        return tuple(condition(end, axis, side) for side, end in enumerate(ends))

    bc = [tn.Periodic() if kind == "P" else pair(kind, axis) for axis, kind in enumerate(kinds)]
    source = manufactured(box, u, diffusion, advection, reaction) + extra_source
    opaque = dim <= 5 and rng.random() < 0.2 and not (times or family == "random")
    label = f"d={dim} {shape} {operator} {''.join(kinds)}"
    label += " advection" * bool(advection) + " callable" * opaque
    pde = tn.PDE(box, diffusion, advection, reaction, bc, **extras)
    periodic = tuple(axis for axis, kind in enumerate(kinds) if kind == "P")
    source = numeric(source, box) if opaque else source
    return Case(pde, source, u, tol, label, times, periodic, tuple(laws))


def trial(seed, family):
    """The same problem, with the references for its readings."""
    case = generated(seed, family)

    def reference(exact):
        return closed_form(exact, case.pde.box, case.periodic, case.laws)

    if case.source is None:
        return eigenproblem(case.label, case.tol, case.pde, case.reference())
    if case.times:
        references = {time: reference(case.exact.subs(tn.t, time)) for time in case.times}
        initial = case.exact.subs(tn.t, 0)
        return transient(case.label, case.tol, case.pde, initial, case.source, references)
    known = case.reference() if case.reference else reference(case.exact)
    return stationary(case.label, case.tol, case.pde, case.source, known)


def _torsion(box, diffusion, reaction, amplitude):
    brick = Brick([Side((i,), "DD", box.lengths[i], diffusion[i]) for i in range(box.dim)])
    known = superposed(brick, [steady(brick, [Step()] * box.dim, amplitude, reaction)], reaction)
    probes = {name: (box.low + point, value) for name, (point, value) in known.probes.items()}
    return known._replace(points=box.low + known.points, probes=probes)


def _ground_state(box, precision, eigenvalues):
    """The normalised ``exp(-x·Px/2)``, sampled with a normal density that is wider than it."""
    dim, log_determinant = box.dim, np.linalg.slogdet(precision)[1]
    normal = np.random.default_rng(0).standard_normal((4000, dim)) * np.sqrt(2)
    points = np.linalg.solve(np.linalg.cholesky(precision).T, normal.T).T
    inside = (abs(points) < box.high).all(1)
    points, squares = points[inside], (normal[inside] ** 2).sum(1)
    peak = np.exp(log_determinant / 4) / np.pi ** (dim / 4)
    integral = (4 * np.pi) ** (dim / 4) / np.exp(log_determinant / 4)
    values, probes = peak * np.exp(-squares / 2), {"peak": (np.zeros(dim), peak)}
    roots = np.exp(squares / 8)
    return Reference(points, roots, values, probes, integral, integral, eigenvalues=eigenvalues)


def _oscillators(rng):
    """A quadratic potential in a box whose walls its lowest states do not feel."""
    dim, k = int(rng.choice([1, 2, 2, 3, 4])), int(rng.integers(2, 5))
    length, stiffness = (10 ** rng.uniform(-6, 6) if rng.random() < 0.5 else 1.0 for _ in range(2))
    rates = np.sort(rng.uniform(1, 2, dim))
    rates[-1] = rates[0] if rng.random() < 0.3 else rates[-1]  # a repeated eigenvalue
    rotation = np.linalg.qr(np.eye(dim) + rng.uniform(0, 0.5) * rng.standard_normal((dim, dim))).Q
    box, kinds = tn.Box([(-7.5 * length, 7.5 * length)] * dim), (tn.Dirichlet(), tn.Neumann())
    x, root = np.array(box.x) / length, rotation * rates @ rotation.T
    potential = sp.expand(x @ (root @ root) @ x) - rng.integers(2) * rates.sum()
    levels = np.sort(np.indices([k] * dim).reshape(dim, -1).T @ (2 * rates))[:k]
    values = (
        (levels + rates.sum() + float(potential.subs(dict.fromkeys(box.x, 0))))
        * stiffness
        / length**2
    )
    pde = tn.PDE(
        box, stiffness, reaction=stiffness / length**2 * potential, bc=kinds[rng.integers(2)]
    )
    ground = np.zeros((1, dim)), sp.exp(-(x @ root @ x) / 2)
    case = Case(pde, None, (values, ground), 10.0 ** -int(rng.integers(3, 8)), f"d={dim} k={k}")
    return case._replace(reference=partial(_ground_state, box, root / length**2, values))


def _factor(rng, s, sharp):
    centre, width = rng.uniform(0.1, 0.9), 10 ** rng.uniform(0, 1.8 if sharp else 0.4)
    return [
        1.5 + sp.sin(3 * width * s + centre),
        sp.exp(-((width * (s - centre)) ** 2)) + int(not sharp),
        1 + centre * s + s**3,
        2 + sp.tanh(width * (s - centre)),
        1 / (1 + (width * (s - centre)) ** 2),
        sp.exp(-width * s),
    ][rng.integers(6)]


def _solution(rng, z):
    dim = len(z)
    shape = rng.choice(["product", "sum", "two products", "ridge"][: 4 if dim <= 6 else 2])
    sharp = rng.random(dim) < (0.5 if dim <= 3 else 1 / dim)

    def factors():
        return [_factor(rng, s, is_sharp) for s, is_sharp in zip(z, sharp, strict=True)]

    if shape == "ridge":
        line = sp.Add(*(rng.uniform(0.2, 1) * s for s in z))
        return shape, [sp.log(0.5 + line), 1 / (1 + line), sp.sqrt(1 + line**2)][rng.integers(3)]
    if shape == "two products":
        return shape, sp.Mul(*factors()) - sp.Mul(*factors()) / 2
    return shape, (sp.Mul if shape == "product" else sp.Add)(*factors())


def _diffusion(rng, z, scale):
    dim = len(z)
    kind = rng.choice(["constant", "diagonal", "coupled", "matrix"][: 4 if 1 < dim <= 8 else 2])
    if kind == "constant":
        return kind, scale
    if kind == "diagonal":
        return kind, [scale * 10 ** rng.uniform(-1, 1) * sp.exp(rng.uniform(-2, 2) * s) for s in z]
    if kind == "coupled":
        return kind, scale * (1 + 10 ** rng.uniform(-0.5, 1.5) * sp.Add(*z[1:]) * z[0] / dim)
    off = rng.uniform(-0.45, 0.45) * (1 if rng.random() < 0.5 else z[0])
    return kind, [
        [scale * {0: 1, 1: off}.get(abs(i - j), 0) for j in range(dim)] for i in range(dim)
    ]
