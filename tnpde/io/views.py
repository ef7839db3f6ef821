"""Slices through a box, and how one is drawn."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tnpde.core.functions.function import Function
from tnpde.core.functions.on_mesh import MeshExpansion
from tnpde.core.spaces.box import Box

_POINTS = 121


class View:
    """One or two ``axes`` of a box, with the others held at a ``point``."""

    def __init__(
        self,
        box: Box,
        live: Sequence[int],
        axes: Any,
        at: Mapping[Any, float] | None,
        point: Any = None,
    ) -> None:
        self.box, self.live = box, list(live)
        named = axes if isinstance(axes, list | tuple) else [axes]
        space = [axis for axis in live if axis in box.space] or self.live
        self.axes = space[:2] if axes is None else [box.axis(own) for own in named]
        if not 1 <= len(set(self.axes) & set(live)) == len(self.axes) <= 2:
            raise ValueError(f"axes must be one or two of those that are left, not {axes!r}.")
        ranges = [law.quantile([0.001, 0.5, 0.999]) if law else [0, 0.5, 1] for law in box.laws]
        self.low, centre, self.high = box.from_unit(np.array(ranges).T, range(box.dim))
        self.point = (
            centre
            if point is None
            else np.where([a in box.space for a in range(box.dim)], point, centre)
        )
        for name, value in (at or {}).items():
            self.point[box.axis(name)] = value

    def line(self, axis: int, count: int = _POINTS) -> np.ndarray:
        return np.linspace(self.low[axis], self.high[axis], count)

    def held(self, shown: Sequence[int]) -> str:
        rest = [axis for axis in self.live if axis not in shown]
        if len(rest) > 2 and len(set(self.point[rest])) == 1:
            return f"\nother axes at {self.point[rest[0]]:.3g}"
        text = ", ".join(f"{self.box.x[axis]}={self.point[axis]:.3g}" for axis in rest[:4])
        return f"\nat {text}{', ...' * (len(rest) > 4)}" * bool(rest)

    def draw(
        self,
        panel: Any,
        values: Callable[[np.ndarray], np.ndarray],
        name: str,
        count: int = _POINTS,
        **style: Any,
    ) -> None:
        lines = [self.line(axis, count if len(self.axes) > 1 else 4 * count) for axis in self.axes]
        grid = np.meshgrid(*lines)
        points = np.tile(self.point, (grid[0].size, 1))
        points[:, self.axes] = np.stack(grid, -1).reshape(len(points), -1)
        labels = [str(self.box.x[axis]) for axis in self.axes]
        found = values(points).reshape(grid[0].shape)
        if len(lines) == 1:
            panel.plot(lines[0], found, **style)
        else:
            panel.figure.colorbar(panel.pcolormesh(*lines, found, shading="gouraud"), ax=panel)
        panel.set(xlabel=labels[0], ylabel=[*labels, name][1], title=name + self.held(self.axes))


def values_of(u: Function) -> Callable[[np.ndarray], np.ndarray]:
    """A function's values, and NaN outside its mesh."""

    def values(points: np.ndarray) -> np.ndarray:
        result, inside = np.full(len(points), np.nan), np.ones(len(points), bool)
        if isinstance(mesh := u.expansion, MeshExpansion):
            unit = ((points - u.box.low) / u.box.lengths)[:, : mesh.space.dim]
            inside = mesh.space.meshes[0].locate(unit)[0] >= 0
        result[inside] = u.lenient()(points[inside]).cpu().numpy()
        return result

    return values


def view_of(u: Function, axes: Any, at: Any) -> View:
    """A slice through the centre may be all zero, so in many axes it goes through a large value."""
    view = View(u.box, u.axes, axes, at)
    if len([axis for axis in u.axes if axis in u.box.space]) <= len(view.axes):
        return view
    lines = np.linspace(u.box.low, u.box.high, 21)[1:-1]
    points = np.r_[view.point[None], lines, u.box.sample(200).numpy()]
    points[:, u.box.random] = view.point[u.box.random]
    sizes = np.nan_to_num(abs(values_of(u)(points)))
    return (
        view
        if sizes[0] > sizes.max() / 100
        else View(u.box, u.axes, axes, at, points[sizes.argmax()])
    )
