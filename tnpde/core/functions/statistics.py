"""Variances and Sobol indices of a function in separated form, by contraction.

The parameters are its last axes. No moment is subtracted from another, so a variance far below
the squared mean keeps its digits.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from tnpde.core.functions.separated import Separated, add, multiply
from tnpde.core.spaces import legendre
from tnpde.core.tensors.rounding import left_singular, rank_within, rounded, triangle
from tnpde.core.tensors.train import Train, on_mode


class Sobol(NamedTuple):
    """The shares of the variance that each parameter explains alone, and in all."""

    first: Tensor
    total: Tensor


def _split(function: Separated) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """The cores of a train of norm one; their means; and what is left of them without those."""
    cores = rounded(function.train).plain()[0]
    rows = [legendre.mean(part).to(cores[0]) for part in function.partitions]
    means = list(map(on_mode, rows, cores))
    rests = [
        core - on_mode(row.T, mean) for core, row, mean in zip(cores, rows, means, strict=True)
    ]
    return cores, means, rests


def _from_left(gram: Tensor, core: Tensor) -> Tensor:
    return core.flatten(0, 1).T @ torch.tensordot(gram, core, 1).flatten(0, 1)


def _from_right(gram: Tensor, core: Tensor) -> Tensor:
    return (core @ gram).flatten(1) @ core.flatten(1).T


def _parts(function: Separated, first: int) -> Callable[[bool, bool], Tensor]:
    """The map from whether the sites on the left and on the right vary too, to each site's part of
    the variance of a function of norm one."""
    cores, means, rests = _split(function)
    averaged, one = cores[:first] + means[first:], cores[0].new_ones(1, 1)
    lefts = [list(accumulate(sites, _from_left, initial=one)) for sites in (averaged, cores)]
    rights = [
        list(accumulate(sites[::-1], _from_right, initial=one))[::-1] for sites in (averaged, cores)
    ]

    def parts(left: bool, right: bool) -> Tensor:
        sites = range(first, len(cores))
        grams = (_from_left(lefts[left][k], rests[k]) * rights[right][k + 1] for k in sites)
        return torch.stack([gram.sum() for gram in grams]).clamp(min=0)

    return parts


def log_deviation(function: Separated, first: int) -> float:
    """The log of the deviation over the sites from ``first`` on, in L2 over those before."""
    return float(_parts(function, first)(False, True).sum().log()) / 2 + function.log_norm


def sobol(function: Separated, first: int) -> Sobol:
    """The indices of the sites from ``first`` on. Variances are integrated over those before."""
    parts = _parts(function, first)
    variance = parts(False, True).sum()  # by the first parameter on which each part depends
    if not variance > max(function.error / 10, 1e-14) ** 2:
        raise ValueError(
            f"The function has no Sobol indices: its deviation is {variance.sqrt():.1e} of its "
            f"norm, which its error of {function.error:.1e} cannot tell from zero."
        )
    return Sobol(parts(False, False) / variance, parts(True, True) / variance)


def fluctuations(function: Separated, first: int, tol: float) -> list[Separated]:
    """Functions of the sites before ``first`` whose squares sum to the variance over the others:
    the Karhunen-Loève modes, largest first."""
    cores, means, rests = _split(function)
    whole, varying = cores[0].new_ones(1, 1), cores[0].new_zeros(1, 1)
    for core, mean, rest in list(zip(cores, means, rests, strict=True))[first:][::-1]:
        varying = triangle(torch.cat([(rest @ whole).flatten(1), mean[:, 0] @ varying], 1))
        whole = triangle((core @ whole).flatten(1))
    vectors, values = left_singular(varying)
    count = rank_within(values**2, tol * values.square().sum())
    growth = 1 / max(float(values.norm()), 1e-300)
    axes, partitions = function.axes[:first], function.partitions[:first]
    return [
        Separated(
            axes,
            partitions,
            Train.of([*cores[: first - 1], cores[first - 1] @ mode[:, None]], function.log_norm),
            function.error * growth,
        )
        for mode in (vectors * values).T[:count]
    ]


def sum_of_squares(parts: Sequence[Separated], tol: float) -> Separated:
    """Each part is rounded as far as its small share in the sum allows."""
    if parts[0].is_zero:
        return parts[0]
    slack = (tol * math.exp(min(2 * (parts[0].log_norm - part.log_norm), 100)) for part in parts)
    lean = (p.rounded(min(share / len(parts), 0.1)) for p, share in zip(parts, slack, strict=True))
    total = multiply([first := next(lean), first])
    for part in lean:
        total = add([total, multiply([part, part])])
    return replace(total, error=2 * parts[0].error)
