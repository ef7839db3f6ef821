"""The distance between two sums of trains that agree term by term, from Gramians alone."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tnpde.core.tensors.train import Train, log_sum


def _transfers(core: Tensor, step: Tensor) -> list[Tensor]:
    """The inner products ``(K, K, r², s²)`` over the mode: core·core, core·step, step·step."""
    terms, r, _, s = core.shape
    a, d = (block.mT.flatten(0, 2) for block in (core, step))
    products = (x @ y.T for x, y in ((a, a), (a, d), (d, d)))
    shape, flat = (terms, r, s) * 2, (terms, terms, r * r, s * s)
    return [p.view(shape).permute(0, 3, 1, 4, 2, 5).reshape(flat) for p in products]


def _swapped(block: Tensor) -> Tensor:
    """The same inner products, with their two sides exchanged."""
    r, s = (math.isqrt(size) for size in block.shape[2:])
    if r == s == 1:
        return block.transpose(0, 1)
    return block.view(*block.shape[:2], r, r, s, s).permute(1, 0, 3, 2, 5, 4).reshape(block.shape)


def perturbation(train: Train, steps: Sequence[Tensor]) -> tuple[float, float]:
    """The log norms of a train, and of its change when ``steps`` are added to its cores.

    The change obeys ``D ← D ⊗ (core + step) + A ⊗ step``, where ``A`` is the train so far, so no
    two nearly equal norms are subtracted. What rounding error remains is added to each norm.
    """
    aa = train.log_weights.new_ones(train.terms, train.terms, 1, 1)
    ad, dd, log = 0 * aa, 0 * aa, train.log_weights
    product, last = torch.matmul if max(train.ranks) > 1 else torch.mul, None
    for site, (core, step) in enumerate(zip(train.cores, steps, strict=True)):
        if last != (last := (id(core), id(step))):
            cc, cs, ss = _transfers(core, step)
            cb, sb = cc + cs, _swapped(cs) + ss
            bb = cb + sb
        mixed = product(ad, sb)
        dd = product(dd, bb) + mixed + _swapped(mixed) + product(aa, ss)
        ad, aa = product(ad, cb) + product(aa, cs), product(aa, cc)
        if site % 8 == 7:
            size = (aa.diagonal().abs() + dd.diagonal().abs()).sum((0, 1)).sqrt().clamp(min=1e-75)
            scale = (size[:, None] * size)[:, :, None, None]
            aa, ad, dd, log = aa / scale, ad / scale, dd / scale, log + size.log()

    def log_norm(gram: Tensor) -> float:
        gram = gram[:, :, 0, 0]
        total, shift = log_sum(gram.flatten(), (log[:, None] + log).flatten())
        noise = 2 * (gram.diagonal().abs().log() / 2 + log).logsumexp(0) + math.log(1e-15)
        return float(torch.logaddexp(total.abs().log() + shift, noise)) / 2

    return log_norm(aa), log_norm(dd)
