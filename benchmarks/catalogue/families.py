"""Families of sources for Poisson's equation on the unit cube, with members to hold out."""

from typing import NamedTuple

import numpy as np
import sympy as sp
from scipy.fft import dst

import tnpde as tn
from benchmarks.catalogue.stationary import cube


class Family(NamedTuple):
    pde: tn.PDE
    sources: list
    unseen: list  # of (source, solution as a function of points)
    tol: float


def peak(box, sharpness, centres):
    """A Gaussian source, and its solution from sine series of the heat equation."""
    source = sp.exp(
        -sharpness * sp.Add(*((x - c) ** 2 for x, c in zip(box.x, centres, strict=True)))
    )

    def solution(points):
        count, step = 2048, 0.4
        nodes, k = (np.arange(count) + 0.5) / count, np.pi * np.arange(1, count // 2 + 1)
        times = np.exp(np.arange(-18, 4, step)) / (box.dim * np.pi**2)
        decay, product = np.exp(-np.outer(k**2, times)), 1.0
        for x, centre in zip(np.asarray(points).T, centres, strict=True):
            series = dst(np.exp(-sharpness * (nodes - centre) ** 2))[: len(k)] / count
            product = product * (np.sin(np.outer(x, k)) * series @ decay)
        return product @ (step * times)

    return source, solution


def widening_peaks():
    """24 sources at d = 8, whose width varies."""
    box, _ = cube(8)
    centres = np.linspace(0.35, 0.65, 8)
    sources = [peak(box, a, centres)[0] for a in np.linspace(1, 20, 24)]
    return Family(
        tn.PDE(box),
        sources,
        [peak(box, a, centres) for a in np.random.default_rng(0).uniform(1, 20, 10)],
        1e-4,
    )


def moving_peaks():
    """81 sources at d = 4, whose centre moves over a plane."""
    box, _ = cube(4)

    def member(p, q):
        return peak(box, 20, (p, q, 1 - p, (p + q) / 2))

    steps = 0.5 + 0.3 * np.cos(np.linspace(0, np.pi, 9))
    unseen = [member(*own) for own in np.random.default_rng(0).uniform(0.2, 0.8, (10, 2))]
    return Family(tn.PDE(box), [member(p, q)[0] for p in steps for q in steps], unseen, 1e-3)


def waves(box, rng):
    """A product of sines of up to 20 wavelengths an axis, and their wavenumbers and phases."""
    own = rng.uniform([1, 0], [40 * np.pi, 2 * np.pi], (box.dim, 2))
    return sp.Mul(*(sp.sin(k * x + phase) for x, (k, phase) in zip(box.x, own, strict=True))), own
