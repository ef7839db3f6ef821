"""Sharing training among the processes of a ``torch.distributed`` group.

Every process draws the same batch and holds the same parameters, and works on its own part of the
sources and the points. Sums over the processes then give what one alone would compute.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor) -> Tensor:
        total = part.contiguous().clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _Sum.apply(grad)


class ProcessGroup:
    """The default process group, or this process alone if there is none."""

    def __init__(self) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)

    def part(self, count: int) -> slice:
        """This process's part of so many things, which may be empty."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def total(self, part: Tensor) -> Tensor:
        """The sum over the processes. Gradients pass, and are summed in their turn."""
        return part if self.size == 1 else _Sum.apply(part)

    def joined(self, rows: Tensor, count: int, each: int = 1) -> Tensor:
        """All the processes' rows, where each has ``each`` rows for the things in its part."""
        if self.size == 1:
            return rows
        part = self.part(count)
        before, after = (
            rows.new_zeros(n * each, *rows.shape[1:]) for n in (part.start, count - part.stop)
        )
        return self.total(torch.cat([before, rows, after]))

    def agree(self, tensors: Iterable[Tensor]) -> None:
        """Give every process the first one's values."""
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(tensor.detach(), 0)
