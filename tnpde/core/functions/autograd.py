"""How a computed function depends on torch tensors, so that gradients reach them.

A solver's steps are never differentiated. When autograd asks for the gradient of some numbers that
were read from a function, their weighted sum is a linear functional, and the dependence answers
for that.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tnpde.core.functions.separated import Separated
from tnpde.core.spaces.partition import Partition

if TYPE_CHECKING:
    from tnpde.core.functions.function import Function

Representer = Callable[[Sequence[Partition]], Separated]


@dataclass(frozen=True)
class Functional:
    """A linear map from functions to numbers. On given partitions it may be the mean of a product
    with a ``representer``, which is a sum over so many ``points``, or smooth if there are none."""

    apply: Callable[[Function], float]
    representer: Representer | None = None
    points: int = 0


class Dependence(ABC):
    """``tensors`` are scalars, and ``tangent(k)`` is the derivative with respect to one."""

    tensors: Sequence[Tensor]

    @abstractmethod
    def tangent(self, index: int) -> Function: ...

    def pull(self, functional: Functional) -> list[float]:
        """The functional's derivative with respect to each tensor."""
        return [functional.apply(self.tangent(index)) for index in range(len(self.tensors))]


@dataclass(frozen=True)
class Known(Dependence):
    """On one tensor, with a given derivative."""

    tensors: Sequence[Tensor]
    derivative: Function

    def tangent(self, index: int) -> Function:
        return self.derivative


@dataclass(frozen=True)
class Link:
    """A function changes by ``chain`` of the change of one that has the ``dependence``. If the
    chain is a mere ``factor``, a representer passes through it."""

    dependence: Dependence
    chain: Callable[[Function], Function] = lambda function: function
    factor: float | None = 1.0

    def then(self, step: Callable[[Function], Function], factor: float | None = None) -> Link:
        product = None if factor is None or self.factor is None else factor * self.factor
        return Link(self.dependence, lambda function: step(self.chain(function)), product)

    def pull(self, functional: Functional) -> list[float]:
        def scaled(partitions: Sequence[Partition]) -> Separated:
            assert functional.representer is not None and self.factor is not None
            return functional.representer(partitions).scaled(self.factor)

        passes = functional.representer is not None and self.factor is not None
        whole = replace(functional, apply=lambda f: functional.apply(self.chain(f)))
        return self.dependence.pull(replace(whole, representer=scaled if passes else None))


def chained(
    links: Sequence[Link], step: Callable[[Function], Function], factor: float | None = None
) -> list[Link]:
    """The links of ``step(u)``, for a linear step, from those of ``u``."""
    return [link.then(step, factor) for link in links]


class _Pull(torch.autograd.Function):
    """Zeros of a value's shape, whose gradient with respect to the tensors is the value's."""

    @staticmethod
    def forward(
        ctx: Any, value: Tensor, pull: Callable[[Tensor], list[float]], *tensors: Tensor
    ) -> Tensor:
        ctx.pull, ctx.likes = pull, [tensor.detach() for tensor in tensors]
        return torch.zeros_like(value)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        slopes = ctx.pull(weights) if weights.any() else [0.0] * len(ctx.likes)
        return None, None, *map(torch.full_like, ctx.likes, slopes)


def attached(
    value: Tensor, tensors: Sequence[Tensor], pull: Callable[[Tensor], list[float]]
) -> Tensor:
    """The value, with ``pull(weights)`` as the gradient of its weighted sum."""
    return value + _Pull.apply(value.detach(), pull, *tensors)


def tracked(
    value: Tensor, links: Sequence[Link], functional: Callable[[Tensor], Functional]
) -> Tensor:
    """A value that was read from a function, with ``functional(weights)`` its weighted sum."""

    def pull(link: Link, weights: Tensor) -> list[float]:
        return link.pull(functional(weights))

    for link in links:
        value = attached(value, link.dependence.tensors, partial(pull, link))
    return value
