"""Closed forms, and ways to measure an error against them."""

import numpy as np
import sympy as sp
from scipy.special import erfc, wofz


def numeric(expr, box):
    """An expression as a function of points ``(n, d)``, by SymPy's own code generation."""
    function = sp.lambdify(box.x, expr, ["scipy", "numpy"], docstring_limit=0)
    return lambda points: function(*np.asarray(points).T) + np.zeros(len(points))


def weighted_points(box, count=4000, seed=0):
    """Points and weights for the L2 norm. Some coordinates lie very near a face, where a
    boundary layer or a corner would escape uniform samples."""
    rng, share, depth = np.random.default_rng(seed), min(0.5, 1 / box.dim), 14.0
    uniform, pick, scale, side = rng.random((4, count, box.dim))
    gap = np.where(pick < share, 0.5 * np.exp(-depth * scale), uniform / 2)
    density = 1 - share + share * (gap > 0.5 * np.exp(-depth)) / (2 * depth * gap)
    unit = np.where(side < 0.5, gap, 1 - gap)
    unit[:, box.random] = box.draw(count, rng)[:, box.random]
    density[:, box.random] = 1
    return np.clip(box.low + box.lengths * unit, box.low, box.high), np.prod(1 / density, axis=1)


def true_error(u, exact, count=4000):
    """The relative L2 error against an expression or a function of points."""
    points, weights = weighted_points(u.box, count)
    values = (numeric(exact, u.box) if isinstance(exact, sp.Basic) else exact)(points)
    misfit, size = u(points).cpu().numpy() - values, abs(values).max()
    return float(np.sqrt(weights @ (misfit / size) ** 2 / (weights @ (values / size) ** 2)))


def _heat_from_one(t, x):
    """The solution of ``h_t = h_xx`` on (0, 1) that starts at one and is zero at the ends."""
    if t > 0.02:
        k = np.pi * np.arange(1, 16, 2)
        return np.sin(x[..., None] * k) @ (4 / k * np.exp(-t * k**2))
    images = 3 if t > 1e-3 else 1
    width = 2 * np.sqrt(t)
    return 1 - sum(
        (-1) ** m * (erfc((m + x) / width) + erfc((m + 1 - x) / width)) for m in range(images)
    )


def torsion(box, diffusion=1.0, reaction=0.0):
    """The solution of ``-Σ a_i u_ii + c u = 1`` with zero boundary, as ``∫ e^(-ct) Π h dt``."""
    rates = np.broadcast_to(diffusion, box.dim) / box.lengths**2
    lowest, step = np.pi**2 * rates.sum() + reaction, 0.25
    times = np.exp(np.arange(-36 - 2 * np.log(box.dim), np.log(40), step)) / lowest

    def solution(points):
        unit, total = (np.asarray(points) - box.low) / box.lengths, 0.0
        for t in times:
            factors = (
                _heat_from_one(t * rate, unit[:, rates == rate]).prod(1) for rate in set(rates)
            )
            total = total + step * t * np.exp(-reaction * t) * np.prod(list(factors), axis=0)
        return total

    return solution


def cube_kernel(x, y):
    """The Dirichlet Green's function of the unit cube, by Ewald's splitting of the image sum:
    screened images for early times, and sines for the rest."""
    x, y, split = np.asarray(x)[:, None], np.asarray(y)[:, None], 0.01
    grid = np.stack(np.meshgrid(*[np.arange(6)] * 3, indexing="ij"), -1).reshape(-1, 3)
    signs, shifts = 1 - 2 * (grid % 2), 2 * (grid // 2 - 1)
    r = np.linalg.norm(x - signs * y - shifts, axis=2)
    near = erfc(r / (2 * np.sqrt(split))) / (4 * np.pi * r) @ signs.prod(1)
    k = np.pi * np.stack(np.meshgrid(*[np.arange(1, 21)] * 3, indexing="ij"), -1).reshape(-1, 3)
    values = (k**2).sum(1)
    return near + 8 * (np.sin(k * x) * np.sin(k * y)).prod(2) @ (np.exp(-split * values) / values)


def manufactured(box, u, diffusion=1, advection=None, reaction=0):
    """The source for which ``u`` is the solution."""
    slopes = [u.diff(x) for x in box.x]
    parts = [reaction * u, *(b * slope for b, slope in zip(advection or (), slopes, strict=False))]
    return sp.Add(
        *parts, *(-flux(box, u, diffusion, i, slopes).diff(x) for i, x in enumerate(box.x))
    )


def flux(box, u, diffusion, axis, slopes=None):
    """Component ``axis`` of ``A∇u``."""
    row = diffusion[axis] if isinstance(diffusion, list) else diffusion
    entries = enumerate(row) if isinstance(row, list) else [(axis, row)]
    return sp.Add(*(a * (slopes[j] if slopes else u.diff(box.x[j])) for j, a in entries if a != 0))


def error_near(u, exact, centre, deviation):
    """The relative L2 error against a Gaussian whose square is the given normal density."""
    points = np.random.default_rng(0).normal(centre, deviation, (2000, u.box.dim))
    return float(np.sqrt(np.mean((u(points).numpy() / numeric(exact, u.box)(points) - 1) ** 2)))


def product_error(u, waves, count=200):
    """The relative L2 error for the source ``Π sin(k_i x_i + φ_i)`` of Poisson's equation on the
    unit cube with zero boundary. The reference integrates products of heat solutions, each the
    free wave plus a correction, in time; the points are drawn uniformly."""
    points = np.random.default_rng(0).random((count, len(waves)))
    lowest, step = np.pi**2 * len(waves), 0.3
    times = np.exp(np.arange(-40, np.log(40), step)) / lowest
    product = np.ones((len(times), count))
    for (k, phase), x in zip(waves, points.T, strict=True):
        product *= [_heat_from_wave(t, x, k, phase) for t in times]
    exact = step * times @ product
    return float(np.linalg.norm(u(points).numpy() - exact) / np.linalg.norm(exact))


def _heat_from_wave(t, x, k, phase):
    """The heat solution on (0, 1) that starts at ``sin(kx + phase)`` and is zero at the ends."""
    if t > 1e-3:
        m = np.pi * np.arange(1, 70)
        difference, total = ((np.sin(w + phase) - np.sin(phase)) / w for w in (k - m, k + m))
        return np.sin(np.outer(x, m)) @ ((difference - total) * np.exp(-t * m**2))

    def spread(centre):  # the integral over (0, 1) of the free heat kernel times the wave
        def beyond(end):
            z = (end - centre) / (2 * np.sqrt(t))
            sign = np.where(z >= 0, 1, -1)
            tail = np.exp(1j * k * end - z**2) * wofz(sign * (k * np.sqrt(t) + 1j * z)) / 2
            return sign * tail + (z < 0) * np.exp(1j * k * centre - t * k**2)

        return (np.exp(1j * phase) * (beyond(0) - beyond(1))).imag

    return spread(x) - spread(-x) - spread(2 - x)
