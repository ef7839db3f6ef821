"""Independent solvers for problems that have no closed form."""

from functools import reduce
from itertools import pairwise

import numpy as np
import skfem
import sympy as sp
from scipy.sparse.linalg import LinearOperator, gmres
from skfem.helpers import grad

import tnpde as tn
from benchmarks.catalogue.references import numeric


def graded(breaks, levels, pieces=2):
    """Even nodes between the breaks, and more that halve their spacing towards each one."""
    fine = 0.5 ** np.arange(1, levels + 1) / (2 * pieces)
    steps = np.r_[fine, np.linspace(0, 0.5, pieces + 1)]
    unit = np.unique(np.r_[steps, 1 - steps])
    return np.unique([a + (b - a) * unit for a, b in pairwise(breaks)])


def finite_elements(box, nodes, source, diffusion=1, advection=None, reaction=0, bc=None):
    """The vertices of a scikit-fem solution, their weights, and its values there."""
    dim = box.dim
    mesh = (skfem.MeshQuad if dim == 2 else skfem.MeshHex).init_tensor(*nodes)
    element = skfem.ElementQuad2() if dim == 2 else skfem.ElementHex2()
    basis = skfem.Basis(mesh, element, intorder=5)

    def at(expr, x):
        return numeric(sp.sympify(expr), box)(np.reshape(x, (dim, -1)).T).reshape(x.shape[1:])

    x = np.asarray(basis.global_coordinates())
    rows = diffusion if isinstance(diffusion, list) else (diffusion * sp.eye(dim)).tolist()
    entries = [(i, j, at(a, x)) for i, row in enumerate(rows) for j, a in enumerate(row) if a != 0]
    speeds, decay = [at(b, x) for b in advection or ()], at(reaction, x)

    def form(u, v, _):
        transport = sum(b * slope for b, slope in zip(speeds, grad(u), strict=False))
        return sum(a * grad(u)[j] * grad(v)[i] for i, j, a in entries) + (transport + decay * u) * v

    matrix = skfem.BilinearForm(form).assemble(basis)
    load = skfem.LinearForm(lambda v, w: at(source, w.x) * v).assemble(basis)
    values, fixed = basis.zeros(), np.zeros(basis.N, dtype=bool)
    for axis, pair in enumerate(bc or [(tn.Dirichlet(0),) * 2] * dim):
        for end, condition in zip(box.intervals[axis], pair, strict=True):
            facets = mesh.facets_satisfying(lambda p, a=axis, e=end: abs(p[a] - e) < 1e-13)
            if condition == tn.Neumann(0):
                continue
            if isinstance(condition, tn.Dirichlet):
                dofs = basis.get_dofs(facets).all()
                values[dofs], fixed[dofs] = at(condition.h, basis.doflocs[:, dofs]), True
                continue
            face = skfem.FacetBasis(mesh, element, facets=facets)
            alpha = getattr(condition, "alpha", 0)
            matrix += skfem.BilinearForm(lambda u, v, w, a=alpha: at(a, w.x) * u * v).assemble(face)
            load += skfem.LinearForm(lambda v, w, h=condition.h: at(h, w.x) * v).assemble(face)
    system = skfem.condense(matrix, load, x=values, D=np.flatnonzero(fixed))
    solution = skfem.solve(*system, solver=None if dim == 2 else _iterative)
    shares = [
        np.gradient(own)[np.searchsorted(own, p)] for own, p in zip(nodes, mesh.p, strict=True)
    ]
    return mesh.p.T, np.prod(shares, axis=0), solution[basis.nodal_dofs[0]]


def _iterative(matrix, load):
    scale = matrix.diagonal() ** -0.5
    scaled = matrix.multiply(scale).multiply(scale[:, None]).tocsr()
    solution, failed = gmres(scaled, scale * load, rtol=1e-10, restart=200, maxiter=50)
    assert not failed
    return scale * solution


def collocation(box, degree, source, diffusion=1, reaction=0):
    """The inner Chebyshev points of a dense spectral solution with zero boundary on the unit
    cube, their weights, and its values there."""
    nodes = (1 - np.cos(np.pi * np.arange(degree + 1) / degree)) / 2
    signs = (-1.0) ** np.arange(degree + 1) * np.r_[2, np.ones(degree - 1), 2]
    slope = np.outer(signs, 1 / signs) / (nodes[:, None] - nodes + np.eye(degree + 1))
    slope -= np.diag(slope.sum(1))
    points = np.stack(np.meshgrid(*[nodes] * box.dim, indexing="ij"), -1)
    fields = (
        numeric(sp.sympify(e), box)(points.reshape(-1, box.dim))
        for e in (diffusion, reaction, source)
    )
    a, c, g = (field.reshape(points.shape[:-1]) for field in fields)
    inner, axes = (slice(1, -1),) * box.dim, range(box.dim)
    values, vectors = np.linalg.eig(-(slope @ slope)[1:-1, 1:-1])

    def along(matrix, block, axis):
        return np.moveaxis(np.tensordot(matrix, block, (1, axis)), 0, axis)

    def operator(flat):
        u = np.pad(flat.reshape(g[inner].shape), 1)
        return (c * u - sum(along(slope, a * along(slope, u, k), k) for k in axes))[inner].ravel()

    def poisson(flat):
        modes = reduce(
            lambda u, k: along(np.linalg.inv(vectors), u, k), axes, flat.reshape(g[inner].shape)
        )
        modes = modes / reduce(np.add.outer, [values] * box.dim)
        return reduce(lambda u, k: along(vectors, u, k), axes, modes).ravel()

    size = g[inner].size
    system = LinearOperator((size, size), lambda flat: poisson(operator(flat)))
    solution, failed = gmres(system, poisson(g[inner].ravel()), rtol=1e-10)
    assert not failed
    weights = reduce(np.multiply.outer, [np.sqrt(nodes * (1 - nodes))[1:-1]] * box.dim)
    return points[inner].reshape(-1, box.dim), weights.ravel(), solution


def distance(u, points, weights, values):
    """The relative L2 distance of a function of points from one of these solutions."""
    misfit = u(points).detach().numpy() - values
    return float(np.sqrt(weights @ misfit**2 / (weights @ values**2)))
