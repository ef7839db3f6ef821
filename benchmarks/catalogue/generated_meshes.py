"""Random problems on meshes: stationary, eigenvalues, in time, and with parameters."""

import numpy as np
import scipy.stats as stats
import sympy as sp

import tnpde as tn
from benchmarks.catalogue import heat
from benchmarks.catalogue.bricks import drawn_brick
from benchmarks.catalogue.heat import Bell, Step
from benchmarks.catalogue.quadrature import gauss, graded, law_rule, triangle
from benchmarks.catalogue.references import numeric
from benchmarks.catalogue.trials import Reference, eigenproblem, stationary, tolerance, transient

DIMENSIONS = [1] * 4 + [2] * 7 + [3]


def steady(rng):
    if rng.random() < 0.2:
        return (_equilateral if rng.random() < 0.4 else _l_shape)(rng)
    brick, reaction, tol = _setting(rng, DIMENSIONS, {1: 8, 2: 5, 3: 3})
    profiles, boundary = _profiles(rng, brick), rng.uniform(0, 1) * (rng.random() < 0.4)
    amplitude = (brick.lowest + reaction) * 10 ** rng.uniform(0, 1)
    release = heat.steady(brick, profiles, amplitude, reaction)
    source = amplitude * brick.product(profiles) + reaction * boundary
    reference = heat.superposed(brick, [release], reaction, boundary)
    return stationary(brick.label, tol, brick.pde(reaction, boundary), source, reference)


def eigen(rng):
    k = int(rng.integers(2, 7))
    if rng.random() < 0.2:
        return _half_square(rng, k)
    brick, reaction, tol = _setting(rng, DIMENSIONS, {1: 8, 2: 5, 3: 2})
    levels = np.ix_(*(side.rate * side.wavenumbers(k) ** 2 for side in brick.sides))
    nodes, weights = gauss(np.linspace(0, 1, {1: 41, 2: 5, 3: 2}[brick.dim]))
    indices = np.indices([len(nodes)] * brick.dim).reshape(brick.dim, -1)
    factors = [side.modes(1, nodes[i])[0] for side, i in zip(brick.sides, indices, strict=True)]
    volume = brick.lengths.prod()
    reference = Reference.from_rule(
        brick.place(nodes[indices.T]),
        volume * weights[indices].prod(0),
        np.prod(factors, axis=0) / np.sqrt(volume),
        brick.place(np.full(brick.dim, 0.5)),
    )._replace(eigenvalues=np.sort(sum(levels).ravel())[:k] + reaction)
    return eigenproblem(f"{brick.label} k={k}", tol, brick.pde(reaction), reference)


def in_time(rng):
    brick, reaction, tol = _setting(rng, DIMENSIONS, {1: 6, 2: 4, 3: 2})
    end, start, source, releases = _flow(rng, brick, reaction)
    times = end, end * rng.uniform(0.2, 0.8)
    references = {time: heat.superposed(brick, releases(time), reaction) for time in times}
    return transient(brick.label, tol, brick.pde(reaction), start, source, references)


def with_parameters(rng):
    brick, reaction, tol = _setting(rng, DIMENSIONS, {1: 6, 2: 3, 3: 2})
    profiles, amplitude = _profiles(rng, brick), brick.lowest + reaction
    # Where the diffusion is smaller, the rule must reach further back.
    release = heat.steady(brick, profiles, amplitude, reaction, least_factor=0.4)
    pde, scale, reference = _randomised(rng, brick, reaction, [release])
    return stationary(brick.label, tol, pde, scale * amplitude * brick.product(profiles), reference)


def in_time_with_parameters(rng):
    brick, reaction, tol = _setting(rng, [1, 1, 2], {1: 5, 2: 3})
    end, start, source, releases = _flow(rng, brick, reaction)
    pde, scale, reference = _randomised(rng, brick, reaction, releases(end))
    return transient(brick.label, tol, pde, scale * start, scale * source, {end: reference})


def _setting(rng, dimensions, digits):
    dim = int(rng.choice(dimensions))
    brick = drawn_brick(rng, dim, meshed=True, turned=rng.random() < 0.3)
    reactive = rng.random() < 0.5 or not brick.lowest
    reaction = reactive * brick.sides[0].rate * 10 ** rng.uniform(0, 3 if dim < 3 else 1)
    return brick, reaction, tolerance(rng, min(3, digits[dim] - 1 + (dim == 3)), digits[dim])


def _profiles(rng, brick):
    if rng.random() < 0.5:
        return [Step()] * brick.dim
    return [Bell(rng.uniform(0.2, 0.8), rng.uniform(0.1, 0.3)) for _ in range(brick.dim)]


def _flow(rng, brick, reaction):
    """An end time, an initial value, a source, and the releases that they amount to by a time."""
    end = 10 ** rng.uniform(-1, 0.3) / (brick.lowest + reaction + brick.sides[0].rate)
    start, source = _profiles(rng, brick), _profiles(rng, brick)
    amplitude = (rng.random() < 0.5) * rng.uniform(0.2, 2) / end

    def releases(time):
        sources = [heat.sustained(source, amplitude, time)] if amplitude else []
        return [heat.initial(start, 1.0, time), *sources]

    return end, brick.product(start), amplitude * brick.product(source), releases


def _randomised(rng, brick, reaction, releases):
    """A PDE whose diffusion is random, a random factor for all its data, and the reference.

    In a quarter of the draws the variance is tiny, so that the L2 error says little about it.
    """
    choices = stats.uniform(-1, 2), stats.beta(2, 3, loc=-1, scale=2)
    laws = [choices[k] for k in rng.integers(2, size=2)]
    parameters = tn.Parameters(laws)
    a, b = parameters.symbols
    spread = 10 ** rng.uniform(-4, -2) if rng.random() < 0.25 else rng.uniform(0.1, 0.6)
    (a_nodes, a_weights), (b_nodes, b_weights) = law_rule(laws[0], 11), law_rule(laws[1], 15)
    scales = 1 + spread * np.sin(2 * b_nodes)
    points, roots, values, totals, probes = [], [], [], [], []
    for k, (node, weight) in enumerate(zip(a_nodes, a_weights, strict=True)):
        part = heat.superposed(brick, releases, reaction, 0, 1 + spread * node, 200, k)
        drawn = rng.choice(len(b_nodes), len(part.points), p=b_weights)
        points.append(np.c_[part.points, np.full(len(drawn), node), b_nodes[drawn]])
        roots.append(np.sqrt(weight) * part.roots)
        values.append(scales[drawn] * part.values)
        totals.append(scales * part.integral)
        probes.append(part.probes)

    def probe(name, i, j):
        point, value = probes[i][name]
        return np.append(point, [a_nodes[i], b_nodes[j]]), scales[j] * value

    highest = np.argmax([part["peak"][1] for part in probes])
    chosen = {"peak": probe("peak", highest, scales.argmax()), "centre": probe("centre", 5, 7)}
    mean = a_weights @ np.array(totals) @ b_weights
    variance = a_weights @ (np.array(totals) - mean) ** 2 @ b_weights
    sample = map(np.concatenate, (points, roots, values))
    pde = brick.pde(reaction, factor=1 + spread * a, parameters=parameters)
    return pde, 1 + spread * sp.sin(2 * b), Reference(*sample, chosen, mean, mean, variance)


def _triangle_mesh(corners, refinements):
    import skfem

    return tn.Mesh(skfem.MeshTri(corners.T.copy(), np.array([[0], [1], [2]])).refined(refinements))


def _equilateral(rng):
    """Saint-Venant's torsion: the product of the distances to the sides, over the height."""
    radius, angles = 10 ** rng.uniform(-2, 2), rng.uniform(0, 2) + 2 * np.pi / 3 * np.arange(3)
    directions = np.c_[np.cos(angles), np.sin(angles)]
    points, weights = triangle(radius * directions)
    values = (radius / 2 + points @ directions.T).prod(1) / (1.5 * radius)
    pde = tn.PDE(_triangle_mesh(radius * directions, int(rng.integers(1, 4))))
    reference = Reference.from_rule(points, weights, values, np.zeros(2))
    return stationary("equilateral triangle", tolerance(rng, 3, 7), pde, 1, reference)


def _half_square(rng, k):
    """The modes of the square that are odd about its diagonal."""
    corners = np.array([[0.0, 0], [1, 0], [1, 1]])
    points, weights = triangle(corners)
    x, y = np.pi * points.T
    values = 2 * (np.sin(x) * np.sin(2 * y) - np.sin(2 * x) * np.sin(y))
    levels = np.sort([np.pi**2 * (m**2 + n**2) for m in range(2, 8) for n in range(1, m)])
    reference = Reference.from_rule(points, weights, values, corners.mean(0))
    pde, tol = tn.PDE(_triangle_mesh(corners, int(rng.integers(2, 4)))), tolerance(rng, 3, 5)
    return eigenproblem(f"half square k={k}", tol, pde, reference._replace(eigenvalues=levels[:k]))


def _l_shape(rng):
    """The singular function of a re-entrant corner, whose two sides are fixed or insulated."""
    import skfem

    plate = skfem.MeshTri.init_lshaped().refined(int(rng.integers(3)))
    names = {"corner": lambda p: abs(p).max(0) < 1, "rim": lambda p: abs(p).max(0) == 1}
    mesh, fixed = tn.Mesh(plate.with_boundaries(names)), rng.random() < 0.5
    x, y = mesh.x
    angle, offset = 2 * sp.atan2(x - y, -x - y) / 3, rng.uniform(0, 1)
    exact = offset + (x**2 + y**2) ** sp.Rational(1, 3) * (sp.cos if fixed else sp.sin)(angle)
    bc = {"corner": tn.Dirichlet(offset) if fixed else tn.Neumann(), "rim": tn.Dirichlet(exact)}
    nodes, weights = graded([(0, 0.01)], panels=2)
    square = np.stack(np.meshgrid(nodes, nodes), -1).reshape(-1, 2)
    points = np.concatenate([square * signs for signs in ((-1, 1), (-1, -1), (1, -1))])
    weights, values = np.tile(np.outer(weights, weights).ravel(), 3), numeric(exact, mesh)(points)
    known = Reference.from_rule(points, weights, values, np.full(2, -0.5))
    thinned = known._replace(points=points[::5], roots=known.roots[::5], values=values[::5])
    return stationary("L-shape", tolerance(rng, 3, 5), tn.PDE(mesh, bc=bc), 0, thinned)
