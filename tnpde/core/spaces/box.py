"""The domain: a product of intervals."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import sympy as sp
import torch
from torch import Tensor

from tnpde.core.limits import MAX_DIMENSION

Groups = tuple[tuple[int, ...], ...]


class Face(NamedTuple):
    """The low (0) or high (1) end of an axis."""

    axis: int
    side: int


class Box:
    """The product of the intervals ``(low, high)``.

    Attributes
    ----------
    x : tuple of sympy.Symbol
        One real symbol per axis, ``x0``, ``x1``, ..., in which to write fields.
    """

    def __init__(self, intervals: Iterable[Sequence[float]]) -> None:
        if not isinstance(intervals, Iterable):
            raise TypeError(f"A Box takes a list of (low, high) pairs, not {intervals!r}.")
        rows = list(islice(intervals, MAX_DIMENSION + 1))
        if not 1 <= len(rows) <= MAX_DIMENSION:
            count = "none" if not rows else "more"
            raise ValueError(f"A Box takes 1 to {MAX_DIMENSION:,} intervals, but got {count}.")
        self.intervals = tuple(_interval(axis, row) for axis, row in enumerate(rows))
        self.dim = len(rows)
        self.low, self.high = np.array(self.intervals).T
        self.lengths = self.high - self.low
        self.log_volume = float(np.log(self.lengths).sum())

    @cached_property
    def x(self) -> tuple[sp.Symbol, ...]:
        return tuple(sp.Symbol(f"x{axis}", real=True) for axis in range(self.dim))

    @cached_property
    def axis_of(self) -> dict[sp.Symbol, int]:
        return {symbol: axis for axis, symbol in enumerate(self.x)}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Box) and self.intervals == other.intervals

    def __hash__(self) -> int:
        return hash(self.intervals)

    def __repr__(self) -> str:
        if self.dim > 1 and len(set(self.intervals)) == 1:
            return f"Box([{self.intervals[0]}] * {self.dim})"
        shown = ", ".join(map(str, self.intervals[:4]))
        return f"Box([{shown}{f', ... {self.dim} axes' if self.dim > 4 else ''}])"

    def sample(self, count: int, seed: int = 0) -> Tensor:
        """Uniformly distributed points ``(count, d)``."""
        unit = np.random.default_rng(seed).random((count, self.dim))
        return torch.from_numpy(self.low + self.lengths * unit)

    def to_unit(self, points: Any, like: Tensor) -> Tensor:
        """Check a user's points, and map them to the unit box with the dtype and device of
        ``like``. Gradients pass."""
        if not isinstance(points, Tensor):
            array = np.asarray(points)
            exact = array.dtype == np.float32
            points = torch.from_numpy(np.array(array, dtype=np.float32 if exact else np.float64))
        if points.ndim != 2 or points.shape[1] != self.dim:
            raise ValueError(
                f"Points must have shape (n, {self.dim}), but have shape {tuple(points.shape)}."
            )
        # A point on a face may have been rounded to just outside it.
        eps = torch.finfo(points.dtype if points.is_floating_point() else torch.float64).eps
        slack = 4 * eps * np.maximum(abs(self.low), abs(self.high)) / self.lengths
        points = points.to(like.device, torch.float64)
        unit = (points - points.new_tensor(self.low)) / points.new_tensor(self.lengths)
        inside = (unit >= -unit.new_tensor(slack)) & (unit <= 1 + unit.new_tensor(slack))
        if not inside.all():
            row, axis = (~inside).nonzero()[0].tolist()
            raise ValueError(
                f"Point {row} lies outside the domain: its x{axis} is {points[row, axis].item()}, "
                f"not within {self.intervals[axis]}."
            )
        return (unit + (unit.clamp(0, 1) - unit).detach()).to(like.dtype)

    def from_unit(self, unit: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        """The coordinates of unit points ``(n, len(axes))``. Only 0 and 1 land on a face."""
        low, high = self.low[list(axes)], self.high[list(axes)]
        points = np.clip(
            low + (high - low) * unit, np.nextafter(low, high), np.nextafter(high, low)
        )
        return np.where(unit == 0, low, np.where(unit == 1, high, points))

    def groups(self, groups: Sequence[Sequence[Any]] | None = None) -> Groups:
        """Check a division of the axes, given by number or symbol. None puts each on its own."""
        if groups is None:
            return tuple((axis,) for axis in range(self.dim))
        if not all(isinstance(group, Iterable) for group in groups):
            raise TypeError(f"groups must be a list of lists of axes, not {groups!r}.")
        result = tuple(tuple(self.axis(axis) for axis in group) for group in groups)
        if not all(result) or sorted(a for group in result for a in group) != list(range(self.dim)):
            raise ValueError(f"groups must hold each of the {self.dim} axes once, not {groups!r}.")
        return result

    def axis(self, name: Any) -> int:
        """The number of an axis that is given by its number or its symbol."""
        if isinstance(name, int | np.integer) and 0 <= name < self.dim:
            return int(name)
        if isinstance(name, sp.Symbol) and name in self.axis_of:
            return self.axis_of[name]
        raise ValueError(f"{name!r} is not an axis of {self}. Use the symbols in box.x.")


def _interval(axis: int, row: Any) -> tuple[float, float]:
    try:
        if isinstance(row, str) or any(isinstance(end, str) for end in row):
            raise TypeError
        low, high = (float(end) for end in row)
    except (TypeError, ValueError):
        raise TypeError(
            f"Interval {axis} must be a (low, high) pair of numbers, not {row!r}."
        ) from None
    if not np.isfinite(high - low):
        raise ValueError(f"Interval {axis} must be finite, but is ({low}, {high}).")
    if not low < high:
        raise ValueError(f"Interval {axis} is empty: ({low}, {high}) needs low < high.")
    return low, high
