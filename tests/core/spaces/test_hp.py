"""hp refinement alone: it is given exact projections, and judged by their true errors."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from numpy.polynomial.legendre import legvander

from benchmarks.catalogue.quadrature import gauss
from tnpde.core.spaces.hp import HpSpace
from tnpde.core.spaces.partition import Partition

# Graded towards both ends of an element, where a singularity may sit.
HALF = np.r_[0, 0.02 * 0.3 ** np.arange(20, 0, -1), np.linspace(0.02, 0.5, 25)]
NODES, WEIGHTS = gauss(np.r_[HALF, 1 - HALF[-2::-1]])


def projection(f, partition):
    """The orthonormal Legendre coefficients of ``f``, and the relative L2 error that they leave."""
    blocks, misfit = [], 0.0
    for (low, high), degree in zip(pairwise(partition.breaks), partition.degrees, strict=True):
        basis = legvander(2 * NODES - 1, degree) * np.sqrt(2 * np.arange(degree + 1) + 1)
        values = f(low + (high - low) * NODES) * np.sqrt(high - low)
        blocks.append(WEIGHTS * values @ basis)
        misfit += WEIGHTS @ (values - basis @ blocks[-1]) ** 2
    coefficients = np.concatenate(blocks)
    norm = np.linalg.norm(coefficients)
    return torch.from_numpy(coefficients[:, None] / norm), np.sqrt(misfit) / norm


def adapted(f, tol):
    """The first space whose error indicator is below ``tol``, and its true error."""
    space = HpSpace(Partition(degrees=(6,)))
    for _ in range(40):
        vectors = projection(f, space.enriched().partition)[0]
        if space.missed(vectors) <= tol:
            return space, projection(f, space.partition)[1]
        space = space.refined(vectors, tol / 2)
    pytest.fail(f"The refinement did not reach {tol}.")


def convergence(f, tols):
    spaces, errors = zip(*(adapted(f, tol) for tol in tols), strict=True)
    assert (np.array(errors) < 2 * tols).all()
    return spaces, np.array([space.size for space in spaces]), np.array(errors)


@pytest.mark.parametrize("end", [0, 1])
def test_a_singularity_converges_exponentially_in_the_root_of_the_size(end):
    spaces, sizes, errors = convergence(lambda x: abs(x - end) ** 1.25, np.logspace(-4, -10, 7))
    rate = -np.polyfit(np.sqrt(sizes), np.log(errors), 1)[0]
    # On one element, the error would fall as size^-3.5, which fits a rate of 1.2 here.
    assert 2.3 < rate < 3.3
    widths = spaces[-1].partition.widths
    assert widths[-end] == widths.min() < 1e-4 and widths[end - 1] > 0.1


def test_a_layer_converges_exponentially_in_the_size():
    _, sizes, errors = convergence(lambda x: np.exp(-x / 1e-4), np.logspace(-3, -11, 9))
    assert 0.2 < -np.polyfit(sizes, np.log(errors), 1)[0] < 1


def test_the_cost_of_a_layer_grows_as_the_logarithm_of_its_width():
    found = [adapted(lambda x, k=k: np.exp(-x * 10**k), 1e-8) for k in (2, 4, 6)]
    sizes = [space.size for space, _ in found]
    assert max(error for _, error in found) < 2e-8
    assert sizes[0] < sizes[1] < sizes[2] < 2 * sizes[1] < 200


def test_an_analytic_function_gets_degrees_and_converges_at_its_bernstein_rate():
    spaces, sizes, errors = convergence(lambda x: 1 / (1 + x), np.logspace(-6, -12, 7))
    assert all(len(space.partition.degrees) == 1 for space in spaces)
    rate = -np.polyfit(sizes, np.log(errors), 1)[0]
    assert rate == pytest.approx(np.log(3 + np.sqrt(8)), rel=0.02)


def test_only_the_elements_that_miss_something_are_refined():
    def f(x):
        return 1 + x + np.where(x > 0.5, np.sin(40 * (x - 0.5)), 0)

    space = HpSpace(Partition.at([0.5], degree=6))
    finer = space.refined(projection(f, space.enriched().partition)[0], 1e-8).partition
    assert (finer.breaks[1], finer.degrees[0]) == (0.5, 6) and sum(finer.degrees[1:]) > 6
