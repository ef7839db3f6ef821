"""Contractions planned once by opt_einsum, and work shared between equal sites."""

from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from typing import Any, TypeVar

import opt_einsum
import torch
from torch import Tensor

from tnpde.core.context import check_time

T = TypeVar("T")
_BATCH = 10  # sites at a time: enough to hide the calls, and few enough to stay in the cache


@lru_cache(maxsize=4096)
def plan(equation: str, *shapes: tuple[int, ...]) -> Callable[..., Tensor]:
    """The cheapest order of contraction for these shapes."""
    return opt_einsum.contract_expression(equation, *shapes, optimize="optimal")


def contract(equation: str, *operands: Tensor) -> Tensor:
    """``einsum`` with a cached plan, on the operands' device.

    Use it for one site's step and loop over the sites: a planner that is given a whole chain
    takes longer than the contraction, and finds a worse order than the sweep.
    """
    check_time()
    return plan(equation, *(operand.shape for operand in operands))(*operands, backend="torch")


def shared(function: Callable[..., T], *columns: Iterable[Any]) -> list[T]:
    """``map``, computing once for each distinct row of objects.

    Axes with equal data hold the very same tensors. Mapping by identity keeps it so, and a
    thousand equal axes then cost the time and memory of one.
    """
    rows = list(zip(*columns, strict=True))
    keys = [tuple(map(id, row)) for row in rows]
    results = {}
    for key, row in dict(zip(keys, rows, strict=True)).items():
        check_time()
        results[key] = function(*row)
    return [results[key] for key in keys]


def together(
    function: Callable[..., tuple[Tensor, ...]], kinds: Iterable[Any], *columns: Iterable[Tensor]
) -> list[Any]:
    """Like ``shared``, but rows of one kind and shape are stacked, and go in one call.

    The function takes the kind and the stacks, and returns a tuple of stacks.
    """
    rows = list(zip(kinds, *columns, strict=True))
    keys = [tuple(map(id, row)) for row in rows]
    batches: dict[Hashable, dict[tuple[int, ...], Any]] = {}
    for key, (_, *tensors) in zip(keys, rows, strict=True):
        batches.setdefault((key[0], tensors[0].shape), {})[key] = tensors
    kind_of = {key: row[0] for key, row in zip(keys, rows, strict=True)}
    results: dict[Hashable, Any] = {}
    for batch in batches.values():
        members = list(batch)
        for some in (members[k : k + _BATCH] for k in range(0, len(members), _BATCH)):
            check_time()
            stacks = map(torch.stack, zip(*(batch[key] for key in some), strict=True))
            outputs = map(torch.unbind, function(kind_of[some[0]], *stacks))
            results.update(zip(some, zip(*outputs, strict=True), strict=True))
    return [results[key] for key in keys]
