"""The numbers that are read from a function, as linear functionals. ``weights`` are what autograd
passes back for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tnpde.core.functions.autograd import Functional, Representer
from tnpde.core.functions.separated import Separated
from tnpde.core.spaces import legendre
from tnpde.core.spaces.box import Box
from tnpde.core.spaces.partition import Partition
from tnpde.core.tensors.train import Train

if TYPE_CHECKING:
    from tnpde.core.functions.function import Function


def values(unit: Tensor, weights: Tensor) -> Functional:
    def apply(f: Function) -> float:
        return float((weights * f.to(unit.device).at_unit(unit.detach())).sum())

    return Functional(apply, _at_points(unit, weights), int(weights.count_nonzero()))


def slopes(box: Box, unit: Tensor, weights: Tensor) -> Functional:
    lengths = unit.new_tensor(box.lengths)
    points = unit.new_tensor(box.low) + lengths * unit.detach()
    representer = None if any(box.laws) else _at_points(unit, weights / lengths, slopes=True)
    return Functional(
        lambda f: float((weights * f.grad(points)).sum()), representer, int(weights.count_nonzero())
    )


def integral(log_measure: float, weight: Tensor) -> Functional:
    one = Separated.constant(float(weight), log_measure)
    return Functional(lambda f: float(weight * f.integral()), lambda partitions: one)


def log_norm(u: Function, log: float, log_measure: float, weight: Tensor) -> Functional:
    """To first order at ``u``, where it is ``log``."""
    own = u.rescaled(float(weight), -2 * log)
    mean = own.compact.scaled(log=log_measure)
    return Functional(lambda f: float((own * f).integral()), lambda partitions: mean)


def _at_points(unit: Tensor, weights: Tensor, slopes: bool = False) -> Representer:
    """The representer of weighted values at points, or of weighted derivatives ``(N, d)``."""

    def representer(partitions: Sequence[Partition]) -> Separated:
        cores = []
        for axis, (part, x) in enumerate(zip(partitions, unit.detach().T, strict=True)):
            orders = [int(own == axis) for own in range(len(partitions))] if slopes else [0]
            cores.append(
                torch.cat([legendre.evaluate(part, x, k) for k in orders])[:, None, :, None]
            )
        flat = weights.t().flatten()
        cores[0] = cores[0] * flat[:, None, None, None]
        train = Train(tuple(cores), torch.zeros_like(flat)).selected(flat.nonzero()[:, 0])
        return Separated(tuple(range(len(cores))), tuple(partitions), train)

    return representer
