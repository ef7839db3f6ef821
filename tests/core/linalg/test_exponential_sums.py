import numpy as np
import pytest
import scipy.linalg
import torch
from numpy.testing import assert_allclose

from tnpde.core.linalg.exponential_sums import TimeRule, density_for, flow
from tnpde.core.linalg.pencil import Pencil


def reciprocal(times, rates):
    return np.exp(times.log_weights - np.outer(rates, times.values)).sum(1)


@pytest.mark.parametrize("tol", [1e-4, 1e-8, 1e-12])
def test_exponential_sums_approximate_the_reciprocal(tol):
    rates = np.geomspace(3, 1e12, 2000)
    even = TimeRule.between(tol**0.5 / 1e12, np.log(4 / tol) / 3, density_for(tol))
    assert tol / 100 < abs(rates * reciprocal(even, rates) - 1).max() < 2 * tol
    short = TimeRule.within(tol, 3)
    error = abs(reciprocal(short, rates) - 1 / rates).max()
    assert tol / 10 < error < tol
    assert short.error(3, 1e12) == pytest.approx(error, rel=0.1)


def test_the_flow_of_a_matrix_far_from_normal():
    matrix = 50 * (2.001 * np.eye(40) - 2 * np.eye(40, k=-1) - 0.001 * np.eye(40, k=1))
    times, start = TimeRule.between(1e-4, 2, 2), np.ones((40, 1))
    cores, logs = flow(Pencil(torch.from_numpy(matrix)), times, torch.from_numpy(start), False)
    exact = [scipy.linalg.expm(-t * matrix) @ start for t in times.values]
    assert_allclose(cores * logs.exp()[:, None, None], exact, atol=1e-12)
