"""Mode singular vectors: how a train varies along each of its modes."""

from itertools import accumulate

import torch
from torch import Tensor

from tnpde.core.tensors.norms import term_norms
from tnpde.core.tensors.plans import shared
from tnpde.core.tensors.rounding import triangle
from tnpde.core.tensors.train import Train, normalized


def mode_vectors(train: Train) -> list[Tensor]:
    """For each site, columns ``(n, m)`` that span its mode, weighted by their importance.

    A linear map ``E`` on the mode changes the tensor by ``‖E @ columns‖`` times its norm. For
    several terms with dense bonds that is a bound, times the sum of their norms.
    """
    shares = (term_norms(train) + train.log_weights).softmax(0).nan_to_num()
    if max(train.ranks) == 1:
        return _product_mode_vectors(
            shared(lambda core: normalized(core.flatten(1))[0], train.cores), shares
        )

    def columns(block: Tensor) -> Tensor:
        block = normalized(block)[0] * shares.sqrt()[:, None, None, None]
        return block.movedim(2, 0).flatten(1)

    rights = [train.log_weights.new_ones(train.terms, 1, 1)]
    for core in train.cores[:0:-1]:
        rights.append(normalized(triangle((core @ rights[-1][:, None]).flatten(2)))[0])
    left, result = rights[0], []
    for core, right in zip(train.cores, reversed(rights), strict=True):
        block = (left @ core.flatten(2)).unflatten(2, core.shape[2:])
        result.append(triangle(columns(block @ right[:, None])))
        left = normalized(triangle(block.flatten(1, 2).mT).mT)[0]
    return result


def _product_mode_vectors(factors: list[Tensor], shares: Tensor) -> list[Tensor]:
    if len(shares) == 1:
        return shared(lambda factor: factor.T * shares, factors)
    grams = shared(lambda factor: factor @ factor.T, factors)
    lefts = accumulate(grams, torch.mul, initial=torch.outer(shares, shares))
    rights = list(accumulate(grams[:0:-1], torch.mul, initial=torch.ones_like(grams[0])))
    known: dict[int, Tensor] = {}
    for factor, left, right in zip(factors, lefts, reversed(rights), strict=False):
        if id(factor) not in known:
            values, vectors = torch.linalg.eigh(left * right)
            root = vectors * (values.abs() + 1e-16 * values[-1]).sqrt()
            known[id(factor)] = normalized(factor.T @ root, keep=0)[0]
    return [known[id(factor)] for factor in factors]
