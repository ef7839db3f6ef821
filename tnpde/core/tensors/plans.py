"""Contractions planned once by opt_einsum, and work shared between equal sites."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, TypeVar

import opt_einsum
from torch import Tensor

T = TypeVar("T")


@lru_cache(maxsize=4096)
def plan(equation: str, *shapes: tuple[int, ...]) -> Callable[..., Tensor]:
    """The cheapest order of contraction for these shapes."""
    return opt_einsum.contract_expression(equation, *shapes, optimize="optimal")


def contract(equation: str, *operands: Tensor) -> Tensor:
    """``einsum`` with a cached plan, on the operands' device.

    Use it for one site's step and loop over the sites: a planner that is given a whole chain
    takes longer than the contraction, and finds a worse order than the sweep.
    """
    return plan(equation, *(operand.shape for operand in operands))(*operands, backend="torch")


def shared(function: Callable[..., T], *columns: Iterable[Any]) -> list[T]:
    """``map``, computing once for each distinct row of objects.

    Axes with equal data hold the very same tensors. Mapping by identity keeps it so, and a
    thousand equal axes then cost the time and memory of one.
    """
    rows = list(zip(*columns, strict=True))
    keys = [tuple(map(id, row)) for row in rows]
    results = {key: function(*row) for key, row in dict(zip(keys, rows, strict=True)).items()}
    return [results[key] for key in keys]
