"""A problem for the tests of training."""

import sympy as sp

import tnpde as tn
from benchmarks.catalogue.references import manufactured


def leaning_bubble():
    """The bubble times an exponential. A model's boundary factor alone is the bubble, and is a
    third away from this, so the hidden layers have to do the rest."""
    bubble = tn.problems.bubble()
    x, y = bubble.pde.domain.x
    solution = bubble.solution * sp.exp(1.5 * x - y)
    return type(bubble)(bubble.pde, manufactured(bubble.pde.domain, solution), solution)
