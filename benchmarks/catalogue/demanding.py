"""Problems that nobody manufactured, and that test a general solver's speed."""

from itertools import product

import numpy as np
import scipy.linalg
import scipy.ndimage
import scipy.optimize
import scipy.stats
import skfem
import sympy as sp
from scipy.special import erf, erfc
from skfem.helpers import dot, grad

import tnpde as tn
from benchmarks.catalogue.stationary import coupled_operator, cube

SQUARE = tn.Box([(0, 1)] * 2)


def coupled_torsion(dim=10):
    """The PDE with A = 1 + Σx/d, b = 1 and c = 1 + Σ x_i x_(i+1). Its source is 1."""
    box, x = cube(dim)
    return tn.PDE(box, **coupled_operator(x))


def swirl(dim=4, speed=100):
    """A strong drift that turns in the plane of each pair of neighbouring axes."""
    box, x = cube(dim)
    padded = [0.5, *x, 0.5]
    return tn.PDE(box, advection=[speed * (padded[k + 2] - padded[k]) for k in range(dim)])


def uncertain_glazing(speed=1000):
    """A recirculating flow in a square, whose speed and diffusion are uncertain."""
    box, (x, y) = cube(2, (-1, 1))
    parameters = tn.Parameters([scipy.stats.uniform(-1, 2)] * 3)
    a, b, c = parameters.symbols
    flow = [speed * (2 + a) * y * (1 - x**2), -speed * (2 + a) * x * (1 - y**2)]
    return tn.PDE(box, 1 + 0.3 * b * x + 0.2 * c * y, flow, parameters=parameters)


def taylor_green(speed=3000):
    """A vortex in a cube, which turns in all three planes."""
    box, x = cube(3)
    sines, cosines = ([wave(sp.pi * s) for s in x] for wave in (sp.sin, sp.cos))
    flow = [sines[k] * cosines[k - 1] * cosines[k - 2] for k in range(3)]
    return tn.PDE(box, advection=[speed * w * b for w, b in zip((1, 1, -2), flow, strict=True)])


def rotating_hill(dim=2, diffusion=1e-3):
    """The PDE that carries a Gaussian round, that Gaussian, and what gives the solution at a time.
    It stays so far from the faces that they change it by less than 1e-7 in one turn."""
    box, x = cube(dim, (-1.5, 1.5))
    turning = np.diag(-1 / np.arange(1, dim), 1) + np.diag(1 / np.arange(1, dim), -1)
    start = np.r_[0.4, np.zeros(dim - 1)]

    def exact(time):
        centre, spread = scipy.linalg.expm(time * turning) @ start, 1 + 160 * diffusion * time
        return lambda p: np.exp(-40 / spread * ((p - centre) ** 2).sum(1)) / spread ** (dim / 2)

    initial = sp.exp(-40 * sum((s - c) ** 2 for s, c in zip(x, start, strict=True)))
    return tn.PDE(box, diffusion, list(turning @ np.array(x))), initial, exact


def stiff_bump(dim=4, height=1e4):
    """The PDE in which A rises that high on a Gaussian, and A itself."""
    box, x = cube(dim)
    diffusion = 1 + height * sp.exp(-20 * sp.Add(*((s - 0.4) ** 2 for s in x)))
    return tn.PDE(box, diffusion), diffusion


def phase_separation():
    """DeepXDE's Allen-Cahn equation, its initial value, and u(0.5) at time one."""
    box, (x,) = cube(1, (-1, 1))
    pde = tn.PDE(box, 0.001, bc=tn.Dirichlet(-1), nonlinearity=lambda u: 5 * (u**3 - u))
    return pde, x**2 * sp.cos(sp.pi * x), -0.24750108


def heated_block():
    """A cold block with one hot face, and its temperature at time one. The faces are so far apart
    that the solution is that of two quarter planes."""
    cold, hot = tn.Dirichlet(0), tn.Dirichlet(1)
    pde = tn.PDE(cube(3, (0, 50))[0], bc=[(cold, hot), cold, tn.Neumann(0)])
    roots, weights = np.polynomial.legendre.leggauss(400)

    def solution(points):  # by Duhamel's principle, in s = depth / 2√t
        depth, side = 50 - points[:, :1], np.minimum(points[:, 1:2], 50 - points[:, 1:2])
        ends = np.log(depth / 2 + 1e-300), np.log(depth / 2 + 7)
        s = np.exp(ends[0] + (ends[1] - ends[0]) * (roots + 1) / 2)
        values = s * np.exp(-(s**2)) * erf(side * s / (depth + 1e-300)) * (ends[1] - ends[0])
        return np.where(depth[:, 0] > 0, values @ weights / np.sqrt(np.pi), erfc(0))

    return pde, solution


def gaussian_well():
    """The PDE, and its eigenvalues number 1, 10 and 60."""
    box, (x, y) = cube(2, (-4, 4))
    pde = tn.PDE(box, 3.8099820803, reaction=-600 * sp.exp(-2 * (x**2 + y**2)))
    return pde, {0: -472.497022, 9: -142.589818, 59: 35.108831}


def cookies(domain=SQUARE):
    """The PDE in which A is uniform on (0.1, 1) in each of nine squares, and A itself."""
    parameters, (x, y) = tn.Parameters([scipy.stats.uniform(0.1, 0.9)] * 9), domain.x
    inside = [
        (x > sp.Rational(i, 7))
        & (x < sp.Rational(i + 1, 7))
        & (y > sp.Rational(j, 7))
        & (y < sp.Rational(j + 1, 7))
        for i, j in product((1, 3, 5), repeat=2)
    ]
    diffusion = sp.Piecewise(*zip(parameters.symbols, inside, strict=True), (1, True))
    return tn.PDE(domain, diffusion, parameters=parameters), diffusion


def exponential_modes(x, count, rate=2.0):
    """The leading eigenpairs of the covariance exp(-rate |x - x'|) on (0, 1)."""
    for k in range(count):
        w = scipy.optimize.brentq(
            lambda w, k=k: w - 2 * np.arctan(rate / w) - k * np.pi, 1e-9, (k + 1) * np.pi
        )
        norm = np.sqrt((1 + (-1) ** k * np.sin(w) / w) / 2)
        yield 2 * rate / (w**2 + rate**2), (sp.sin if k % 2 else sp.cos)(w * (x - 0.5)) / norm


def karhunen_loeve(domain=SQUARE, count=10):
    """The PDE in which log A has the leading terms of the covariance exp(-2 ‖x - x'‖₁), and A."""
    parameters = tn.Parameters([scipy.stats.norm()] * count)
    pairs = product(*(exponential_modes(x, count) for x in domain.x))
    modes = sorted(((a * b, f * g) for (a, f), (b, g) in pairs), key=lambda mode: -mode[0])
    terms = zip(modes, parameters.symbols, strict=False)
    diffusion = sp.exp(sp.Add(*(np.sqrt(value) * mode * y for (value, mode), y in terms)))
    return tn.PDE(domain, diffusion, parameters=parameters), diffusion


def random_medium(*shape, seed=0):
    """The exponential of a smoothed random array whose deviation is one."""
    noise = np.random.default_rng(seed).standard_normal(shape)
    smooth = scipy.ndimage.gaussian_filter(noise, [min(n / 16, 8) for n in shape])
    return np.exp(smooth / smooth.std())


def through_layers(table):
    """The solution of -(A u')' = 1 on (0, 1) with zero ends, for A constant on equal cells."""
    edges = np.linspace(0, 1, len(table) + 1)
    first, second = (np.r_[0, np.cumsum(np.diff(edges**p) / p / table)] for p in (1, 2))

    def solution(points):
        x = np.asarray(points)[:, 0]
        k = np.searchsorted(edges[1:-1], x)
        ones, lines = (
            sums[k] + (x**p - edges[k] ** p) / p / table[k] for p, sums in ((1, first), (2, second))
        )
        return second[-1] / first[-1] * ones - lines

    return solution


def through_cells(table, splits):
    """The same on the unit square, by scikit-fem's biquadratic elements on cells that are split so
    many times along each axis: points, their weights, and the values there."""
    mesh = skfem.MeshQuad.init_tensor(*(np.linspace(0, 1, splits * n + 1) for n in table.shape))
    basis = skfem.Basis(mesh, skfem.ElementQuad2(), intorder=4)
    nodes = np.array(basis.global_coordinates())
    diffusion = table[tuple((x * n).astype(int) for x, n in zip(nodes, table.shape, strict=True))]
    matrix = skfem.BilinearForm(lambda u, v, _: diffusion * dot(grad(u), grad(v))).assemble(basis)
    load = skfem.LinearForm(lambda v, _: v).assemble(basis)
    solution = skfem.solve(
        *skfem.condense(matrix, load, D=basis.get_dofs()),
        solver=skfem.solver_direct_scipy(permc_spec="MMD_AT_PLUS_A"),
    )
    return nodes.reshape(2, -1).T, basis.dx.ravel(), np.array(basis.interpolate(solution)).ravel()
