"""AMEn against dense solves, with no outer loop to repair its mistakes."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.operators import chain
from tests.support.trains import entries, random_train, seeds
from tnpde.core.context import Deadline
from tnpde.core.linalg import amen
from tnpde.core.linalg.pencil import Pencil
from tnpde.core.tensors.mpo import ProductTerm, mpo_from_products
from tnpde.core.tensors.norms import log_norm
from tnpde.core.tensors.train import Train, dot

SIZES = [5, 6, 6, 5]


def solved(operator, load, tol, contrast=3.0, skew=False, max_rank=100, seconds=60):
    """The outcome from a random guess of rank one, and its true relative error."""
    sizes = [len(pencil.values) for pencil in operator.pencils]
    system = amen.LinearSystem(operator.mpo, operator.pencils, [load], None, 0.0, contrast, skew)
    guess, limits = random_train(sizes, 99, terms=1, rank=1), [max_rank] * (len(sizes) - 1)
    outcome = amen.solve(system, guess, tol, limits, Deadline(seconds))
    exact = np.linalg.solve(operator.dense, entries(load).ravel())
    return outcome, np.linalg.norm(entries(outcome.train).ravel() - exact) / np.linalg.norm(exact)


@settings(max_examples=15)
@given(st.lists(st.integers(2, 5), min_size=1, max_size=4), seeds, st.sampled_from([0.0, 3.0]))
def test_it_agrees_with_a_dense_solve(sizes, seed, skew):
    operator = chain(sizes, seed, coupling=5.0, skew=skew)
    outcome, error = solved(operator, random_train(sizes, seed), 1e-9)
    assert outcome.failure is None and error < 1e-9


@pytest.mark.parametrize("skew", [0.0, 20.0])
def test_the_error_and_the_ranks_follow_the_tolerance(skew):
    operator, load = chain(SIZES, 0, 5.0, skew), random_train(SIZES, 1, terms=1, rank=1)
    ranks = []
    for tol in (1e-2, 1e-4, 1e-10):
        outcome, error = solved(operator, load, tol, skew=bool(skew))
        assert outcome.failure is None and error <= outcome.error + 1e-14 and error < tol
        ranks.append(max(outcome.train.ranks))
    assert ranks[0] < ranks[2] == 30


@pytest.mark.parametrize("skew", [0.0, 20.0])
def test_a_kronecker_sum_is_solved_by_its_preconditioner_alone(skew):
    operator, load = chain(SIZES, 2, 0.0, skew), random_train(SIZES, 3)
    assert solved(operator, load, 1e-10, contrast=None, skew=bool(skew))[1] < 1e-10


def test_a_solution_of_low_rank_is_found_with_low_rank():
    operator, wanted = chain(SIZES, 4, 5.0), entries(random_train(SIZES, 5, terms=1, rank=2))
    rest, cores = (operator.dense @ wanted.ravel())[None], []
    for n in SIZES[:-1]:
        left, rest = np.linalg.qr(rest.reshape(len(rest) * n, -1))
        cores.append(left.reshape(-1, n, left.shape[1]))
    load = Train.of([torch.from_numpy(core) for core in (*cores, rest[..., None])])
    outcome, error = solved(operator, load, 1e-8)
    # A sweep widens each bond by a few directions of the residual. The full rank is 30.
    assert error < 1e-8 and max(outcome.train.ranks) <= 8


@settings(max_examples=6)
@given(seeds, st.sampled_from([1e-3, 1e-6]), st.sampled_from([0.0, 3.0]))
def test_sweeps_in_tucker_factors_agree_with_a_dense_solve(seed, tol, skew):
    sizes = [9, 24, 9]
    operator, load = chain(sizes, seed, 5.0, skew), random_train(sizes, seed, terms=1, rank=3)
    with mock.patch.object(amen, "_SMALL_CORE", 0):
        outcome, error = solved(operator, load, tol)
    assert outcome.failure is None and error < tol


def test_a_term_outside_every_tucker_factor_is_found():
    """The load's second term is orthogonal to the guess, and to its residual, at every site."""
    size, sites = 12, 5
    pencils = [Pencil(torch.diag(torch.arange(1.0, size + 1).double()))] * sites
    entry = pencils[0].stiffness[None, :, :, None]
    terms = [ProductTerm(1.0, k, {k: "K"}) for k in range(sites)]
    mpo = [
        core.filled(lambda _: entry) for core in mpo_from_products(terms, sites, lambda _: (1, 1))
    ]
    guess = random_train([4] * sites, 0, terms=1, rank=4).mapped(
        [torch.eye(size, 4).double()] * sites
    )
    hidden = Train.of([torch.eye(size).double()[None, :, 6:7]] * sites)
    load = Train.stack([guess.scaled(log=-log_norm(guess)), hidden])
    system = amen.LinearSystem(mpo, pencils, [load], None, 0.0, 2.0, False)
    with mock.patch.object(amen, "_SMALL_CORE", 0):
        found = amen.solve(system, guess, 1e-8, [100] * (sites - 1), Deadline()).train
    assert dot(found, hidden) == pytest.approx(1 / (7 * sites), rel=1e-7)


def test_a_rank_limit_is_reported_with_an_honest_error():
    outcome, error = solved(chain(SIZES, 6, 5.0), random_train(SIZES, 7), 1e-10, max_rank=2)
    assert "max_rank=2" in str(outcome.failure)
    assert 1e-4 < error < 3 * outcome.error


def test_no_time_is_no_claim_of_accuracy():
    outcome, _ = solved(chain(SIZES, 6), random_train(SIZES, 7), 1e-10, seconds=-1)
    assert "time_limit" in str(outcome.failure) and outcome.error == np.inf
