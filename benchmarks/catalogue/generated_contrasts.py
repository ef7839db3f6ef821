"""Random problems with contrasts and barriers up to 1e16, on boxes and on meshes.

Each varies along one axis, where it is ``-(p u')' = p f / a`` with ``p = a exp(-∫b/a)``, and is
solved by quadrature of its Green's function, all of whose terms are positive.

The condition number is Skeel's, ``max |L⁻¹(a + |b|)|``: the response to a relative change in each
row of the operator ``L``. To it is added ``max |a'/a|``, the response to a shift of the argument.
A problem is well-conditioned if that, times the rounding error on a grid of 100 cells, is below
its ``tol``.
"""

import numpy as np
import sympy as sp

import tnpde as tn
from benchmarks.catalogue.bricks import Brick, Side
from benchmarks.catalogue.quadrature import cumulative, gauss, graded
from benchmarks.catalogue.trials import Reference, stationary, tolerance

ROUNDING = 100**2 * np.finfo(float).eps
X = sp.Symbol("x", real=True)


def layers(rng):
    count, digits = int(rng.integers(2, 6)), rng.uniform(1, 16)
    cuts = ((np.arange(1, count) + rng.uniform(-0.4, 0.4, count - 1)) / count).tolist()
    powers = digits * (rng.permutation([0, 1, *rng.random(count - 2)]) - rng.integers(2))
    pieces = zip((10**powers).tolist(), [*(cut > X for cut in cuts), True], strict=True)
    features = [(cut, 1.0) for cut in cuts]
    return _along_x(rng, f"{count} layers 1e{digits:.0f}", sp.Piecewise(*pieces), 0, features)


def barrier(rng):
    """Committors and passage times in a tilted periodic potential, in either form."""
    digits, tilt, wells = rng.uniform(1, 16), rng.uniform(-0.4, 0.4), int(rng.integers(1, 4))
    potential = tilt * X + int(rng.choice([-1, 1])) * sp.cos(2 * wells * sp.pi * X) / 2
    temperature = np.ptp(_values(potential, np.linspace(0, 1, 1001))) / (digits * np.log(10))
    if rng.random() < 0.5:
        return _along_x(rng, f"barrier 1e{digits:.0f}", sp.exp(-potential / temperature), 0)
    return _along_x(rng, f"drift 1e{digits:.0f}", temperature, potential / temperature)


def turning_point(rng):
    """The drift ``±(x - c)``. With the plus sign, the ill-conditioning is exponential."""
    diffusion, sign = 10 ** rng.uniform(-3, -1), int(rng.choice([-1, 1]))
    potential = sign * (X - rng.uniform(0.3, 0.7)) ** 2 / (2 * diffusion)
    return _along_x(rng, f"drift {sign:+} diffusion {diffusion:.0e}", diffusion, potential)


def degenerate(rng):
    """A diffusion that all but vanishes at a face."""
    if rng.random() < 0.2:
        return _annulus(rng)
    power, face = [sp.S.Half, 1, 2][rng.integers(3)], int(rng.random() < 0.3)
    # Near 1, the nodes of the reference could not resolve a thinner layer.
    gap = 10 ** -rng.uniform(1, 5 if face else 8 if power == 2 else 12)
    diffusion = ((1 - X if face else X) + gap) ** power
    label = f"(distance to {face} + {gap:.0e})^{power}"
    return _along_x(rng, label, diffusion, 0, [(face, gap / 4)], float(power) / gap)


def _values(expr, nodes):
    return sp.lambdify(X, expr, "numpy")(nodes) + np.zeros(len(nodes))


def _along_x(rng, label, diffusion, potential, features=(), steepness=0.0):
    """``-(a u')' + a V' u' = f`` on (0, 1), perhaps extruded along an insulated second axis."""
    meshed, dim = rng.random() < 0.5, int(rng.choice([1, 1, 1, 2]))
    ends = "DN" if rng.random() < 0.25 else "DD"
    source = float(ends == "DN" or rng.random() < 0.5)
    low, high = (0, 0) if source else rng.permutation([0, 1]).tolist()
    nodes, weights = graded(features, panels=300)
    slope = sp.diff(potential, X)
    if meshed and max(steepness, abs(_values(slope, nodes)).max()) > 100:
        dim = 1  # along a thin layer, triangles of a regular shape take minutes
    tol, drift = tolerance(rng, 3, 4 if meshed and dim == 2 else 7), diffusion * slope
    a, density = _values(diffusion, nodes), np.exp(-_values(potential, nodes))

    def from_low(values):
        return cumulative(values, weights)

    def from_high(values):
        return cumulative(values[::-1], weights[::-1])[::-1]

    resistance = 1 / (a * density)
    left, right, total = from_low(resistance), from_high(resistance), weights @ resistance

    def inverse(load):
        load = load * density
        if ends == "DN":
            return from_low(resistance * from_high(load))
        return right / total * from_low(left * load) + left / total * from_high(right * load)

    values = inverse(source) + (low * right + high * left) / total
    condition = inverse(a + abs(_values(drift, nodes))).max() + steepness

    brick = Brick([Side((0,), ends), Side((1,), "NN")][:dim], rng if meshed else None)
    points = np.c_[nodes, rng.random((len(nodes), dim - 1))]
    reference = Reference.from_rule(points, weights, values, np.full(dim, 0.5))
    pair = tn.Dirichlet(low), tn.Dirichlet(high) if ends == "DD" else tn.Neumann()
    bc = {"face 0 0": pair[0], "face 0 1": pair[1]} if meshed else [pair, tn.Neumann()][:dim]
    diffusion, drift = (sp.sympify(f).subs(X, brick.domain.x[0]) for f in (diffusion, drift))
    pde = tn.PDE(brick.domain, diffusion, [drift, 0][:dim] if drift != 0 else None, bc=bc)
    label = f"{brick.label} {label}, source {source:.0f}, condition {condition:.0e}"
    return stationary(label, tol, pde, source, reference, bool(ROUNDING * condition <= tol))


def _annulus(rng):
    """Laplace's equation in polar coordinates, around a small insulated hole."""
    hole, tol = 10 ** rng.uniform(-5, -1), tolerance(rng, 4, 8)
    box = tn.Box([(hole, 1), (0, 2 * np.pi)])
    r, angle = box.x
    pde = tn.PDE(box, [r, 1 / r], bc=[(tn.Neumann(), tn.Dirichlet(sp.cos(angle))), tn.Periodic()])
    (s, radial), (angles, angular) = graded([(0, hole / 4)], panels=4), gauss([0, np.pi, 2 * np.pi])
    points = np.stack(np.meshgrid(hole + (1 - hole) * s, angles, indexing="ij"), -1).reshape(-1, 2)
    r, angle = points.T
    values = (r + hole**2 / r) * np.cos(angle) / (1 + hole**2)
    weights = (1 - hole) * np.outer(radial, angular).ravel()
    reference = Reference.from_rule(points, weights, values, [0.5, np.pi])
    label = f"annulus with a hole of {hole:.0e}"
    return stationary(label, tol, pde, 0, reference, ROUNDING / hole <= tol)
