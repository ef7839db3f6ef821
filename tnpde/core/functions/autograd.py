"""How a computed function depends on torch tensors, so that gradients reach them.

A solver's steps are never differentiated. When autograd asks for the gradient of some numbers that
were read from a function, their weighted sum is a linear functional, and ``Derivatives``
answers for that.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tnpde.core.context import isolated
from tnpde.core.functions.functionals import Functional

Step = Callable[[Any], Any]  # a linear map from one Function to another


class Derivatives(ABC):
    """The derivatives of a function with respect to ``count`` numbers."""

    count: int

    @abstractmethod
    def tangent(self, index: int) -> Any:
        """The derivative with respect to one number, as a ``Function``."""

    def pull(self, functional: Functional) -> list[float]:
        """A functional's derivative with respect to each number. An adjoint solve overrides it."""
        return [functional.apply(self.tangent(index)) for index in range(self.count)]


@dataclass(frozen=True)
class Known(Derivatives):
    """One derivative, which is given."""

    derivative: Any
    count = 1

    def tangent(self, index: int) -> Any:
        return self.derivative


@dataclass(frozen=True)
class Link:
    """A function changes with scalar ``tensors`` by ``chain`` of the change of one whose
    ``derivatives`` are found on demand. If the chain is a mere ``factor``, a load passes it."""

    tensors: Sequence[Tensor]
    derivatives: Callable[[], Derivatives]
    chain: Step = lambda function: function
    factor: float | None = 1.0

    def then(self, step: Step, factor: float | None = None) -> Link:
        product = None if factor is None or self.factor is None else factor * self.factor
        return Link(self.tensors, self.derivatives, lambda f: step(self.chain(f)), product)

    def pull(self, functional: Functional) -> list[float]:
        load = (
            None if self.factor is None else functional.load and functional.load.scaled(self.factor)
        )
        return self.derivatives().pull(Functional(lambda f: functional.apply(self.chain(f)), load))


def chained(links: Sequence[Link], step: Step, factor: float | None = None) -> list[Link]:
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
        with isolated():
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
        value = attached(value, link.tensors, partial(pull, link))
    return value
