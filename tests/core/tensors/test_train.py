import math

import numpy as np
import pytest
import torch
from hypothesis import given
from numpy.testing import assert_allclose

from benchmarks.suites.memory import peak_bytes
from tests.support.trains import entries, modes, random_train, seeds
from tnpde.core.tensors.difference import perturbation
from tnpde.core.tensors.plans import contract, plan, shared
from tnpde.core.tensors.train import Train, inner, telescoped


@given(modes, seeds)
def test_algebra_matches_dense(modes, seed):
    a, b = random_train(modes, seed), random_train(modes, seed + 1)
    x, y = entries(a), entries(b)
    assert_allclose(a.dense(), x, atol=1e-10)
    assert_allclose(entries(Train.stack([a, b.scaled(-2)])), x - 2 * y, atol=1e-10)
    assert_allclose(entries(a.hadamard(b)), x * y, atol=1e-9)
    assert_allclose(entries(a.balanced()), x, atol=1e-10)
    assert_allclose(entries(a.mirrored()), x.T, atol=1e-10)
    mantissa, log = inner(a, b)
    assert float(mantissa * log.exp()) == pytest.approx((x * y).sum(), abs=1e-8)


@given(modes, seeds)
def test_a_small_perturbation_is_measured_without_cancellation(modes, seed):
    a = random_train(modes, seed)
    steps = [
        torch.from_numpy(np.random.default_rng(seed).standard_normal(c.shape)) for c in a.cores
    ]
    slope = entries(Train(tuple(telescoped(a.cores, steps, a.cores)), a.log_weights))
    moved = Train(tuple(c + 1e-7 * s for c, s in zip(a.cores, steps, strict=True)), a.log_weights)
    assert_allclose((entries(moved) - entries(a)) / 1e-7, slope, atol=1e-3)
    size, change = perturbation(a, [1e-20 * step for step in steps])
    assert math.exp(size) == pytest.approx(np.linalg.norm(entries(a)))
    assert math.exp(change) * 1e20 == pytest.approx(np.linalg.norm(slope))


@pytest.mark.parametrize("terms, rank", [(2, 30), (12, 2)])
def test_inner_products_of_sums_take_little_memory(terms, rank):
    a, b = (random_train([3] * 4, seed, terms, rank) for seed in (0, 1))
    mantissa, log = inner(a, b)
    assert float(mantissa * log.exp()) == pytest.approx((entries(a) * entries(b)).sum())
    assert peak_bytes(lambda: inner(a, b)) < 2**20


def test_a_long_product_keeps_its_scale():
    train = Train.of([torch.full((1, 4, 1), 5.0, dtype=torch.float64)] * 2000)
    mantissa, log = inner(train, train)
    assert float(mantissa.log() + log) == pytest.approx(2000 * math.log(100))


def test_plans_are_cached():
    a, b = torch.rand(3, 11), torch.rand(11, 5)
    contract("ab,bc->ac", a, b)
    misses = plan.cache_info().misses
    assert torch.allclose(contract("ab,bc->ac", a, b), a @ b)
    assert plan.cache_info().misses == misses


def test_equal_sites_share_one_result():
    one, other = object(), object()
    first, second, third = shared(lambda _: [], [one, other, one])
    assert first is third and first is not second
