"""The linear functionals that readings are, in the forms that an adjoint solve needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tnpde.core.functions.separated import Separated
from tnpde.core.spaces import legendre
from tnpde.core.spaces.partition import Partition
from tnpde.core.tensors.train import Train


@dataclass(frozen=True)
class PointLoads:
    """``Σ weights · u(points)`` on the unit box, for weights ``(N,)``. With weights ``(N, d)`` it
    is the same sum of the derivatives along the unit box's axes."""

    points: Tensor
    weights: Tensor

    @property
    def count(self) -> int:
        return int(self.weights.count_nonzero())

    def scaled(self, factor: float) -> PointLoads:
        return replace(self, weights=factor * self.weights)

    def representer(self, partitions: Sequence[Partition]) -> Separated:
        """The function on these partitions whose mean product with ``u`` is the sum."""
        cores, axes = [], range(len(partitions))
        for axis, part, x in zip(axes, partitions, self.points.T, strict=True):
            orders = [int(along == axis) for along in axes] if self.weights.ndim > 1 else [0]
            rows = torch.cat([legendre.evaluate(part, x, order) for order in orders])
            cores.append(rows[:, None, :, None])
        flat = self.weights.t().flatten().to(self.points)
        cores[0] = cores[0] * flat[:, None, None, None]
        train = Train(tuple(cores), torch.zeros_like(flat)).selected(flat.nonzero()[:, 0])
        return Separated(tuple(axes), tuple(partitions), train)


@dataclass(frozen=True)
class Density:
    """``factor · ∫ function · u`` over a domain whose box has the measure ``exp(log_measure)``.
    ``function`` is a ``Function``, or None for the constant one."""

    function: Any
    factor: float
    log_measure: float
    count = 0  # of points

    def scaled(self, factor: float) -> Density:
        return replace(self, factor=factor * self.factor)

    def representer(self, partitions: Sequence[Partition]) -> Separated:
        function = Separated.constant() if self.function is None else self.function.compact
        return function.scaled(self.factor, self.log_measure)


@dataclass(frozen=True)
class Functional:
    """A linear map from a ``Function`` to a number, and its ``load`` where that is known."""

    apply: Callable[[Any], float]
    load: PointLoads | Density | None = None
