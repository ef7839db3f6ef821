"""Norms and distances of trains, which stay accurate where terms cancel."""

import math

import torch
from torch import Tensor

from tnpde.core.tensors.plans import shared
from tnpde.core.tensors.rounding import compressed, right_factors, rounded
from tnpde.core.tensors.train import Train, inner, log_term_norms


def term_norms(train: Train) -> Tensor:
    """The log norm of each term, without its weight."""
    if max(train.ranks) > 1:
        return log_term_norms(train.cores)
    return torch.stack(shared(lambda core: core.flatten(1).norm(dim=1), train.cores)).log().sum(0)


def _log_gram_noise(train: Train, log_size: float) -> float:
    """The smallest relative norm that an expanded square still shows, as a logarithm."""
    return math.log(4e-16 * (len(train.cores) + abs(log_size))) / 2


def log_norm(train: Train, log_floor: float = -math.inf) -> float:
    """The log of the Frobenius norm, accurate even where the terms cancel each other.

    A norm below ``exp(log_floor)`` may be overestimated up to there, which can save time.
    """
    bound = float((term_norms(train) + train.log_weights).logsumexp(0))
    if train.terms == 1 or bound == -math.inf:
        return bound
    mantissa, log = inner(train, train)
    # Expanding the square is quick, but loses twice the digits that cancel.
    estimate = float(mantissa.abs().log() + log) / 2
    noise = bound + _log_gram_noise(train, bound)
    if estimate > bound - 4 or log_floor > noise:
        return max(estimate, noise)
    factors, _, norms = right_factors(compressed(train)[0])
    top = norms.max().nan_to_num(neginf=0.0)
    return float(top + ((norms - top).exp()[:, None, None] * factors[0]).sum(0).norm().log())


def distance(train: Train, reference: Train, floor: float = 0.0) -> float:
    """``‖train - reference‖ / ‖reference‖``, or a bound of it below ``floor``. Zero for zeros."""
    size = log_norm(reference)
    log_floor = size + math.log(floor) if floor else -math.inf
    if max(*train.ranks, *reference.ranks) > 1 and max(train.terms, reference.terms) > 1:
        # Stacking would pad many terms to the larger ranks.
        log_size = log_norm(train)
        if log_floor > size + _log_gram_noise(train, size) + 1 and abs(log_size - size) < 1:
            mantissa, log = inner(train, reference)
            square = 1 + math.exp(2 * (log_size - size)) - 2 * mantissa * (log - 2 * size).exp()
            return math.sqrt(max(float(square), 0.0) + math.exp(2 * _log_gram_noise(train, size)))
        train, reference = rounded(train), rounded(reference)
    distance = log_norm(Train.stack([train, reference.scaled(-1)]), log_floor)
    return 0.0 if distance == -math.inf else math.exp(min(700.0, distance - size))
