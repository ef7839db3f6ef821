from functools import reduce

import numpy as np
import pytest
import torch
from hypothesis import given
from numpy.testing import assert_allclose

from tests.support.trains import entries, random_train, seeds
from tnpde.core.linalg.kronecker import KroneckerInverse
from tnpde.core.linalg.pencil import Pencil
from tnpde.core.tensors.mpo import ProductTerm, bilinear, mpo_from_products


@given(seeds)
def test_a_woven_operator_is_the_sum_of_its_strands(seed):
    rng = np.random.default_rng(seed)
    matrices, products, dense = rng.standard_normal((3, 2, 2)), [], 0
    for _ in range(rng.integers(1, 7)):
        sites = rng.choice(4, rng.integers(1, 5), replace=False).tolist()
        product = ProductTerm(
            rng.standard_normal(), sites[0], {k: int(rng.integers(3)) for k in sites}
        )
        factors = [matrices[product.labels[k]] if k in sites else np.eye(2) for k in range(4)]
        products, dense = [*products, product], dense + product.weight * reduce(np.kron, factors)
    blocks = torch.from_numpy(matrices)[:, None, :, :, None]
    operator = [
        core.filled(blocks.__getitem__) for core in mpo_from_products(products, 4, lambda _: (1, 1))
    ]
    train = random_train([2] * 4, seed, terms=1)
    cores, log_scale = train.plain()
    value, log = bilinear(operator, cores)
    x = entries(train).ravel()
    assert float(value * (log + 2 * log_scale).exp()) == pytest.approx(x @ dense @ x, abs=1e-8)


def test_sums_over_sites_and_neighbours_have_low_rank():
    products = [ProductTerm(1.0, k, {k: "a"}) for k in range(500)]
    assert max(core.right for core in mpo_from_products(products, 500, lambda _: (1, 1))) == 2
    products += [ProductTerm(1.0, k + 1, {k: "b", k + 1: "b"}) for k in range(499)]
    assert max(core.right for core in mpo_from_products(products, 500, lambda _: (1, 1))) == 3


def test_the_lowest_eigenvalues_of_a_graded_matrix_are_accurate():
    rng, scales = np.random.default_rng(0), np.logspace(0, 11, 30)
    order = rng.permutation(30)
    core = np.eye(30) + 0.02 * (lambda m: m + m.T)(rng.standard_normal((30, 30)))
    matrix = (scales * core * scales[:, None])[order][:, order]
    exact = 1 / np.linalg.eigvalsh(np.linalg.inv(core) / scales / scales[:, None])[::-1]
    assert_allclose(
        Pencil(torch.from_numpy(matrix)).values.sort().values[:3], exact[:3], rtol=1e-12
    )


@pytest.mark.parametrize("skew", [False, True])
def test_a_kronecker_sum_is_inverted(skew):
    rng, pairs = np.random.default_rng(1), []
    for n in (3, 5, 4):
        a, b, c = rng.standard_normal((3, n, n))
        pairs.append((a @ a.T - np.eye(n) + 10 * skew * (c - c.T), b @ b.T + np.eye(n)))
    dense = sum(reduce(np.kron, [pair[k != j] for j, pair in enumerate(pairs)]) for k in range(3))
    pencils = tuple(Pencil(*map(torch.from_numpy, pair)) for pair in pairs)
    right = rng.standard_normal((3, 5, 4))
    solution = KroneckerInverse(pencils, 0.0, skew)(torch.from_numpy(right))
    assert_allclose(dense @ solution.numpy().ravel(), right.ravel(), atol=1e-9)
