"""The experiments of the slides on optimal sampling."""

import math

import numpy as np
import scipy.stats
import sympy as sp
import torch

import tnpde as tn
from tnpde import natural

NORMAL, UNIT = tn.Parameters([scipy.stats.norm()]), tn.Box([(0, 1)])


def exponential(size):
    """The Hermite coefficients of exp, and its squared distance from their span."""
    coefficients = np.array([math.exp(0.5) / math.sqrt(math.factorial(k)) for k in range(size)])
    return coefficients, math.exp(2) - coefficients @ coefficients


def hermite(seed, size=7, target=None, **parts):
    """Descent towards exp, or another target, in the span of the first Hermite polynomials."""
    loss = natural.Distance(sp.exp(NORMAL.x[0]) if target is None else target, NORMAL)
    return natural.Descent(natural.Linear(NORMAL, size - 1), loss, natural.Scheme(**parts), seed)


def within(descent):
    """Its squared distance from the best approximation of exp."""
    own = descent.model.parameters.numpy()
    return float(np.square(own - exponential(len(own))[0]).sum())


class SquaredReLU(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x) ** 2


def shallow(seed, **parts):
    """Descent towards sin 2πx with 20 units, whose kinks start at random places in (0, 1)."""
    rng = np.random.default_rng(seed)
    module = torch.nn.Sequential(torch.nn.Linear(1, 20), SquaredReLU(), torch.nn.Linear(20, 1))
    signs = rng.choice([-1.0, 1.0], 20)
    start = np.r_[signs, -signs * rng.random(20), rng.uniform(-1, 1, 21) / 20**0.5]
    torch.nn.utils.vector_to_parameters(torch.from_numpy(start), module.parameters())
    loss = natural.Distance(sp.sin(2 * sp.pi * UNIT.x[0]), UNIT)
    return natural.Descent(
        natural.Network(UNIT, module), loss, natural.Scheme(samples=200, **parts), seed
    )
