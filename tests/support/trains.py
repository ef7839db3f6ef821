"""Random small trains, and their entries by ``numpy.einsum``."""

import numpy as np
import torch
from hypothesis import strategies as st

from tnpde.core.tensors.train import Train

modes = st.lists(st.integers(1, 4), min_size=1, max_size=4)
seeds = st.integers(0, 2**31)


def random_train(modes, seed, terms=None, rank=None):
    rng = np.random.default_rng(seed)
    terms = terms or int(rng.integers(1, 4))
    ranks = [1, *(rank or rng.integers(1, 4) for _ in modes[1:]), 1]
    cores = (
        rng.standard_normal((terms, r, n, s))
        for r, n, s in zip(ranks, modes, ranks[1:], strict=False)
    )
    return Train(tuple(map(torch.from_numpy, cores)), torch.from_numpy(rng.standard_normal(terms)))


def entries(train):
    block = np.exp(train.log_weights.numpy())[:, None]
    for core in train.cores:
        block = np.einsum("k...r,krns->k...ns", block, core.numpy())
    return block.sum(0)[..., 0]
