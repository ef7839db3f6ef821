"""Evaluation of a train at points."""

from collections.abc import Callable

import torch
from torch import Tensor

from tnpde.core.tensors.train import Train, log_sum, normalized

CHUNK_BYTES = 2**22  # of one site's intermediate, which then stays in the cache


def chunk_rows(train: Train) -> int:
    """How many points to evaluate at a time."""
    widest = max(max(k * r * s, n) for k, r, n, s in {core.shape for core in train.cores})
    return max(64, (CHUNK_BYTES if train.device.type == "cpu" else 2**28) // (8 * widest))


def evaluate(train: Train, points: Tensor, features: Callable[[int, Tensor], Tensor]) -> Tensor:
    """Values ``(N,)`` of the function whose site ``k`` has the basis ``features(k, points)``."""
    results = []
    for chunk in points.split(chunk_rows(train)):
        state = chunk.new_ones(len(chunk), train.terms, 1)
        logs = train.log_weights.to(chunk.dtype).expand(len(chunk), -1)
        for site, core in enumerate(train.cores):
            matrices = torch.tensordot(
                features(site, chunk), core.to(chunk.dtype), ([1], [2])
            )  # (N, K, r, s)
            if core.shape[1] == 1:
                state = state * matrices[:, :, 0]
            else:
                state = (state[:, :, :, None] * matrices).sum(2)
            if site % 4 == 3:
                state, log = normalized(state, keep=2)
                logs = logs + log
        mantissa, log = log_sum(state[:, :, 0], logs)
        results.append(mantissa * log.exp())
    return torch.cat(results)
