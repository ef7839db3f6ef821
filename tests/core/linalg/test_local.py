"""GMRES and the system for one core, against dense linear algebra."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.support.trains import seeds
from tnpde.core.context import Deadline
from tnpde.core.linalg.local import LocalSystem, gmres
from tnpde.core.tensors.mpo import Block, SparseCore


def disc(size, radius, seed):
    """A matrix whose eigenvalues fill a disc around one, and a right side."""
    rng = np.random.default_rng(seed)
    noise = rng.standard_normal((size, size)) / np.sqrt(size)
    return np.eye(size) + radius * noise, rng.standard_normal(size)


def run(matrix, right, reduction, steps, floor=0.0):
    """The solution, its estimated error, and the number of products."""
    products = []

    def apply(x):
        products.append(x)
        return torch.from_numpy(matrix) @ x

    x, left = gmres(apply, torch.from_numpy(right), reduction, floor, steps, Deadline())
    return x.numpy(), left, len(products)


@given(st.integers(1, 40), seeds)
def test_gmres_agrees_with_a_dense_solve(size, seed):
    matrix, right = disc(size, 0.5, seed)
    x, left, _ = run(matrix, right, 1e-12, size + 1)
    assert left == 0
    assert_allclose(x, np.linalg.solve(matrix, right), atol=1e-10 * np.linalg.norm(x))


@given(st.integers(2, 8), seeds)
def test_gmres_minimises_the_residual_over_the_krylov_space(steps, seed):
    matrix, right = disc(30, 0.8, seed)
    krylov = np.transpose([np.linalg.matrix_power(matrix, k) @ right for k in range(steps)])
    best = krylov @ np.linalg.lstsq(matrix @ krylov, right, rcond=None)[0]
    x, left, products = run(matrix, right, 1e-14, steps)
    assert products == steps and left > 0
    assert_allclose(x, best, atol=1e-8)


@pytest.mark.parametrize("radius", [0.2, 0.5])
def test_gmres_stops_on_time_and_converges_at_the_radius_of_the_spectrum(radius):
    matrix, right = disc(400, radius, 0)
    x, _, products = run(matrix, right, 1e-10, 100)
    reduction = np.linalg.norm(matrix @ x - right) / np.linalg.norm(right)
    assert 1e-10 * radius / 2 < reduction <= 1e-10
    assert reduction ** (1 / products) == pytest.approx(radius, rel=0.1)


def test_gmres_ends_at_an_invariant_subspace():
    spectrum, right = np.repeat([1.0, -2.0, 5.0], 10), np.arange(30.0)
    x, left, products = run(np.diag(spectrum), right, 1e-13, 30)
    assert (left, products) == (0, 3)
    assert_allclose(x, right / spectrum, atol=1e-12)


@pytest.mark.parametrize(
    ("shape", "noise"),
    [((3, 5, 4), 0.3), ((8, 9, 10), 0.05), ((8, 9, 10), 3.0)],
    ids=["factorised", "iterated", "factorised after the iteration fails"],
)
def test_the_local_system_is_solved(shape, noise):
    rng = np.random.default_rng(0)
    left, site, right = (
        np.stack([np.eye(n), noise ** (1 / 3) * rng.standard_normal((n, n)) / np.sqrt(n)])
        for n in shape
    )
    entry = torch.from_numpy(np.einsum("pmn,pq->pmnq", site, np.eye(2)))
    core = SparseCore(2, 2, (Block(slice(0, 2), slice(0, 2), 1.0, entry),))
    system = LocalSystem(torch.from_numpy(left), core, torch.from_numpy(right))
    dense = sum(np.kron(np.kron(a, b), c) for a, b, c in zip(left, site, right, strict=True))
    load = torch.from_numpy(rng.standard_normal(shape))
    assert_allclose(system(load).flatten(), dense @ load.numpy().ravel(), atol=1e-12)
    update, error = system.solve(load, lambda x: x, 1e-11, 0.0, Deadline())
    exact = np.linalg.solve(dense, load.numpy().ravel())
    assert error == 0
    assert_allclose(update.flatten(), exact, atol=1e-10 * np.linalg.norm(exact))
