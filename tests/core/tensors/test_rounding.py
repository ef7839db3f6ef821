import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.support.trains import entries, modes, random_train, seeds
from tnpde.core.tensors.modes import mode_vectors
from tnpde.core.tensors.norms import distance, log_norm
from tnpde.core.tensors.rounding import permuted, rounded, rounded_sum
from tnpde.core.tensors.train import Train


@given(modes, seeds, st.sampled_from([1e-12, 1e-2, 0.3]))
def test_rounding_keeps_its_tolerance(modes, seed, tol):
    train = random_train(modes, seed)
    exact, result = entries(train), rounded(train, tol)
    assert np.linalg.norm(entries(result) - exact) <= tol * np.linalg.norm(exact)
    assert math.exp(log_norm(train)) == pytest.approx(np.linalg.norm(exact))


def test_rounding_finds_the_true_rank_of_a_long_sum():
    train = random_train([20] * 5, 0, terms=1, rank=3)
    copies = [train.scaled(k) for k in range(1, 31)]
    for total in (rounded(Train.stack(copies)), rounded_sum(copies)):
        assert total.ranks == (1, 3, 3, 3, 3, 1)
        assert distance(total, train.scaled(465)) < 1e-13


@pytest.mark.parametrize("terms, rank", [(1, 3), (12, 1), (12, 2)])
def test_the_norm_of_a_difference_goes_below_the_root_of_epsilon(terms, rank):
    train = random_train([5] * 30, 1, terms, rank)
    assert distance(train.scaled(1 + 1e-11), train) == pytest.approx(1e-11, rel=1e-2)


def test_zero_rounds_to_zero():
    zero = random_train([3, 3], 0).scaled(0.0)
    assert log_norm(rounded(zero)) == -math.inf
    assert not entries(rounded(zero)).any()


@given(modes, seeds, st.sampled_from([(1, None), (3, 1)]))
def test_profiles_have_the_gramian_of_each_mode(modes, seed, shape):
    train = random_train(modes, seed, *shape)
    exact = entries(train) / np.linalg.norm(entries(train))
    for site, columns in enumerate(mode_vectors(train)):
        unfolded = np.moveaxis(exact, site, 0).reshape(modes[site], -1)
        assert_allclose(columns @ columns.T, unfolded @ unfolded.T, atol=1e-9)


@given(modes, seeds)
def test_permuting_transposes(modes, seed):
    train, order = random_train(modes, seed), np.random.default_rng(seed).permutation(len(modes))
    result = permuted(train, order.tolist())
    assert_allclose(entries(result), entries(train).transpose(order), atol=1e-9)
    assert result.cores[0].dtype == torch.float64
