"""Where the fields change quickly along an axis that has no mesh: time, or a parameter.

A field may do so at a few nodes only, as does a heater that is switched on. So it is sampled in
every cell, at its expression's landmarks among other places, and is then resolved along the axis
at the nodes whose histories span all the others.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from tnpde.core.fields import expressions
from tnpde.core.fields.cross import Request
from tnpde.core.fields.field import Expression, Field
from tnpde.core.spaces.laws import quantiles
from tnpde.core.spaces.partition import Partition
from tnpde.core.spaces.search import scatter
from tnpde.solver.discretisation.fem.discrete import Discrete, Integral
from tnpde.solver.discretisation.fem.layers import arguments, nearest_zero

_NODES = 3000  # at which a field is sampled
_PLACES = 24, 384  # along the axis, for an expression and for a callable
_HISTORIES = 3, 24  # that are resolved, where nothing can hide and where something may


def _landmarks(field: Field, axis: int) -> tuple[list[float], list[float]]:
    """The places at which an argument is least, and those that are corners whatever the other
    axes are."""
    places, corners = [], []
    switches = expressions.switches(field.expr) if isinstance(field, Expression) else ()
    for expr, singular in (arguments(field) | {switch: True for switch, _ in switches}).items():
        argument: Field = Expression(expr, field.box, field.name)
        if axis not in argument.axes:
            continue
        if not (alone := argument.axes == (axis,)):
            starts = scatter(np.random.default_rng(0), 200, len(argument.axes))
            point = zip(argument.axes, nearest_zero(argument, starts, 12)[0], strict=True)
            argument = argument.held({other: x for other, x in point if other != axis})
        least, sharp = expressions.landmarks(
            lambda x, f=argument: f.sample(x[:, None][:, : len(f.axes)], check=False),  # type: ignore[misc]
            singular,
        )
        places += least.tolist()
        corners += sharp.tolist() * alone
    return places, corners


def partitions_along(
    discrete: Discrete, data: Sequence[Integral], axis: int, y: np.ndarray, request: Request
) -> Iterator[Partition]:
    """Partitions of an axis that resolve the data, with the other axes past space at ``y``."""
    box, rng = discrete.equation.box, np.random.default_rng(request.seed)
    for integral in (integral for integral in data if axis in integral.field.axes):
        field, nodes = integral.field, discrete.space.region(integral.region).nodes
        places, corners = _landmarks(field, axis)
        yield Partition.at(corners)
        opaque, marks = not isinstance(field, Expression), np.unique(np.r_[0, places, 1])
        even = (np.arange(_PLACES[opaque]) + 0.47)[:, None] / _PLACES[opaque]
        along = np.r_[
            quantiles([box.laws[axis]], even)[:, 0],
            (marks[1:] + marks[:-1]) / 2,
            marks[1:-1] + 1e-9,
        ]
        points = np.tile(y, (len(along), 1))
        points[:, axis - len(box.space)] = along
        rows = np.unique(
            np.linspace(0, len(nodes) - 1, _NODES if opaque or places else 200).astype(int)
        )
        rest = discrete.sample(integral, points, rows).copy()
        floor = request.tol * np.linalg.norm(rest, axis=1).max()
        for _ in range(_HISTORIES[opaque or bool(places)]):  # Gram-Schmidt with pivoting
            sizes = np.linalg.norm(rest, axis=1)
            row = int(sizes.argmax()) if floor else rng.integers(len(rows))
            if floor and sizes[row] <= floor:
                break
            held = dict(enumerate(np.r_[nodes[rows[row]], y].tolist()))
            history = field.held({a: x for a, x in held.items() if a != axis and a in field.axes})
            yield history.separated(request).over([axis]).partitions[0]
            if not floor:
                break
            rest -= np.outer(rest @ rest[row], rest[row] / sizes[row] ** 2)
