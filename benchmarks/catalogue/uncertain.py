"""Problems with random coefficients, and finite element solves at fixed parameters."""

import math

import numpy as np
import scipy.stats
import skfem
import sympy as sp
from skfem.helpers import dot, grad

import tnpde as tn

SQUARE = tn.Box([(0, 1)] * 2)
MOMENTS = {"affine": (0.0361444946, 3.72627e-6), "lognormal": (0.0347795371, 4.13539e-6)}


def _series(amplitude, symbols):
    x0, x1 = SQUARE.x
    terms = []
    for m, y in enumerate(symbols, 1):
        k = math.floor(-0.5 + math.sqrt(0.25 + 2 * m))
        first = m - k * (k + 1) // 2
        waves = sp.cos(2 * sp.pi * first * x0) * sp.cos(2 * sp.pi * (k - first) * x1)
        terms.append(amplitude / m**2 * waves * y)
    return sp.Add(*terms)


def affine(count=20, domain=SQUARE):
    """The PDE with A = 1 + Σ 0.547 m⁻² φ_m y_m for uniform y, and A itself."""
    parameters = tn.Parameters([scipy.stats.uniform(-1, 2)] * count)
    diffusion = 1 + _series(0.547, parameters.symbols)
    return tn.PDE(domain, diffusion, parameters=parameters), diffusion


def lognormal(count=10, domain=SQUARE):
    """The same with A = exp(Σ 0.5 m⁻² φ_m y_m) for normal y."""
    parameters = tn.Parameters([scipy.stats.norm()] * count)
    diffusion = sp.exp(_series(0.5, parameters.symbols))
    return tn.PDE(domain, diffusion, parameters=parameters), diffusion


def inclusions(count=8):
    """The L-shaped domain with squares in which A is uniform on (0.2, 2), and 1 elsewhere."""
    domain = tn.Mesh(skfem.MeshTri.init_lshaped().refined(3))
    parameters = tn.Parameters([scipy.stats.uniform(0.2, 1.8)] * count)
    x0, x1 = domain.x
    centres = [(a, b) for a in (-3, -1, 1, 3) for b in (-3, -1, 1, 3) if min(a, b) < 0]
    inside = [(abs(x0 - a / 4) < 1 / 8) & (abs(x1 - b / 4) < 1 / 8) for a, b in centres]
    diffusion = sp.Piecewise(*zip(parameters.symbols, inside, strict=False), (1, True))
    return tn.PDE(domain, diffusion, parameters=parameters), diffusion


def field_error(u, pde, diffusion, mesh=None, count=10):
    """The relative L2 error for the source 1, over space and fresh parameters, against cubic
    elements that scikit-fem assembles and solves."""
    edges = (1 - np.cos(np.linspace(0, np.pi, 33))) / 2
    basis = skfem.Basis(mesh or skfem.MeshTri.init_tensor(edges, edges), skfem.ElementTriP3())
    nodes = np.array(basis.global_coordinates())
    coefficient = sp.lambdify([pde.domain.x, pde.parameters.symbols], diffusion)
    load = skfem.LinearForm(lambda v, w: v).assemble(basis)
    form = skfem.BilinearForm(lambda a, b, w: w.k * dot(grad(a), grad(b)))
    misfit = size = 0.0
    for y in pde.parameters.sample(count, seed=2718).numpy():
        matrix = form.assemble(basis, k=coefficient(nodes, y))
        exact = basis.interpolate(skfem.solve(*skfem.condense(matrix, load, D=basis.get_dofs())))
        points = np.c_[nodes.reshape(2, -1).T, np.tile(y, (nodes[0].size, 1))]
        values = u(points).numpy().reshape(basis.dx.shape)
        misfit += (basis.dx * (values - np.array(exact)) ** 2).sum()
        size += (basis.dx * np.array(exact) ** 2).sum()
    return math.sqrt(misfit / size)


def ishigami():
    """The parameters, the function, and its first-order and total Sobol indices."""
    parameters = tn.Parameters([scipy.stats.uniform(-np.pi, 2 * np.pi)] * 3)
    a, b, c = parameters.symbols
    first, second, mixed = (1 + np.pi**4 / 50) ** 2 / 2, 49 / 8, 8 * np.pi**8 / 22_500
    variance = first + second + mixed
    return (
        parameters,
        sp.sin(a) + 7 * sp.sin(b) ** 2 + c**4 * sp.sin(a) / 10,
        np.array([first, second, 0]) / variance,
        np.array([first + mixed, second, mixed]) / variance,
    )


def sampled_error(u, exact, domain, parameters=None):
    """The relative L2 distance from an expression, on random points."""
    points, symbols = domain.sample(4000, seed=1).numpy(), list(domain.x)
    if parameters is not None:
        points = np.c_[points, parameters.sample(4000, 2)]
        symbols = symbols + list(parameters.symbols)
    values = sp.lambdify(symbols, exact)(*points.T)
    return np.linalg.norm(u(points).numpy() - values) / np.linalg.norm(values * np.ones(4000))
