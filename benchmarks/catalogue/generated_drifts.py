"""Random flows whose speed along each axis depends on the others, at high Péclet numbers."""

from functools import reduce

import numpy as np
import scipy.linalg
import sympy as sp
from numpy.polynomial import legendre
from scipy.sparse.linalg import LinearOperator, gmres

import tnpde as tn
from benchmarks.catalogue.trials import Reference, stationary, tolerance, transient


def _grid(nodes, weights, dim):
    points = np.stack(np.meshgrid(*[nodes] * dim, indexing="ij"), -1).reshape(-1, dim)
    return points, reduce(np.multiply.outer, [weights] * dim).ravel()


def _along(matrix, block, axis):
    return np.moveaxis(np.tensordot(matrix, block, (1, axis)), 0, axis)


def collocated(x, drift, source, degree=48):
    """``-Δu + b·∇u = g`` in (-1, 1)³ with zero boundary values, at the inner Lobatto nodes."""
    top = legendre.Legendre.basis(degree)
    nodes = np.r_[-1, np.sort(top.deriv().roots().real), 1]
    derivative = np.outer(top(nodes), 1 / top(nodes)) / (
        nodes[:, None] - nodes + np.eye(degree + 1)
    )
    derivative -= np.diag(derivative.sum(1))
    first, second = (m[1:-1, 1:-1] for m in (derivative, -derivative @ derivative))
    points, weights = _grid(nodes[1:-1], 2 / (degree * (degree + 1) * top(nodes[1:-1]) ** 2), 3)
    shape, (values, vectors) = (degree - 1,) * 3, np.linalg.eig(second)
    *speeds, load = (sp.lambdify(x, f)(*points.T) + 0 * weights for f in (*drift, source))
    sums, duals = reduce(np.add.outer, [values] * 3), np.linalg.inv(vectors)

    def poisson(flat):
        block = reduce(lambda b, k: _along(duals, b, k), range(3), flat.reshape(shape))
        return reduce(lambda b, k: _along(vectors, b, k), range(3), block / sums)

    def operator(flat):
        u = poisson(flat)
        return flat + sum(b * _along(first, u, k).ravel() for k, b in enumerate(speeds))

    matrix = LinearOperator((len(load),) * 2, operator, dtype=float)
    solution, failed = gmres(matrix, load, rtol=1e-9, restart=200, maxiter=20)
    assert not failed
    return Reference.from_rule(points, weights, poisson(solution).ravel(), np.zeros(3))


def enclosed(rng):
    """The curl of a random potential that vanishes on the faces of a cube, in a plane or not."""
    box, speed, plane = tn.Box([(-1, 1)] * 3), 10 ** rng.uniform(1.3, 2.3), rng.random() < 0.4
    x = box.x

    def linear():
        return rng.choice([-1, 1]) + sum(rng.uniform(-0.5, 0.5) * s for s in x)

    weights = np.eye(3)[rng.integers(3)] if plane else rng.uniform(0.3, 1, 3)
    bubbles = [(1 - x[k - 1] ** 2) * (1 - x[k - 2] ** 2) for k in range(3)]
    potential = [speed * w * b * linear() for w, b in zip(weights, bubbles, strict=True)]
    drift = [potential[k - 1].diff(x[k - 2]) - potential[k - 2].diff(x[k - 1]) for k in range(3)]
    source, label = linear(), f"speed {speed:.0f}" + " in a plane" * plane
    pde, tol = tn.PDE(box, advection=drift), tolerance(rng, 2, 5)
    return stationary(label, tol, pde, source, collocated(x, drift, source))


def carried(rng):
    """A Gaussian that a rotation of varying speed carries round, far from the faces."""
    dim, diffusion, end = (
        int(rng.choice([2, 2, 3])),
        10 ** rng.uniform(-3.3, -2.5),
        rng.uniform(1, 3),
    )
    box, turning, start = tn.Box([(-1.5, 1.5)] * dim), *rng.standard_normal((2, dim, dim))
    turning = (turning - turning.T) / np.linalg.norm(turning - turning.T, 2)
    start, pulse = 0.4 * start[0] / np.linalg.norm(start[0]), float(rng.choice([0, 0.5]))
    nodes, weights = legendre.leggauss(60)
    points, weights = _grid(1.5 * nodes, 1.5 * weights, dim)

    def reference(time):
        centre = scipy.linalg.expm((time + pulse * np.sin(time)) * turning) @ start
        spread = 1 + 120 * diffusion * time
        values = np.exp(-30 / spread * ((points - centre) ** 2).sum(1)) / spread ** (dim / 2)
        return Reference.from_rule(points, weights, values, centre)

    drift = [(1 + pulse * sp.cos(tn.t)) * b for b in turning @ np.array(box.x)]
    initial = sp.exp(-30 * sum((s - c) ** 2 for s, c in zip(box.x, start, strict=True)))
    label, tol = f"d={dim}, diffusion {diffusion:.0e}", tolerance(rng, 2, 7 - dim)
    references = {time: reference(time) for time in (rng.uniform(0.2, 0.8) * end, end)}
    return transient(label, tol, tn.PDE(box, diffusion, drift), initial, 0, references)
