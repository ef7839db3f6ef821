"""The space with which a box starts: one that sees all the data. Two levels that both missed a
narrow feature would agree on a solution without it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import sympy as sp
import torch

from tnpde.core.context import Context
from tnpde.core.estimate import Budget
from tnpde.core.fields.cross import Request
from tnpde.core.fields.field import Expression, Field
from tnpde.core.spaces.box import Box
from tnpde.core.spaces.hp import HpSpace, seeing
from tnpde.core.spaces.partition import Partition
from tnpde.core.tensors.modes import mode_vectors
from tnpde.core.tensors.rounding import triangle
from tnpde.solver.discretisation.sparse.first_mesh import first_mesh
from tnpde.solver.discretisation.sparse.hp_product import HpProduct, bounded
from tnpde.solver.discretisation.sparse.protocol import NodalSpace
from tnpde.solver.discretisation.tensor.nonlinear import fields_in
from tnpde.solver.discretisation.tensor.problem import too_rough
from tnpde.solver.problems.compiler.probes import Probe
from tnpde.solver.problems.equation import Equation
from tnpde.solver.problems.jets import jets_in
from tnpde.solver.problems.point_masses import placed
from tnpde.solver.problems.residual import Integrand, Residual

_MAX_DEGREES = {False: (40, 20, 24), True: (40, 10, 6)}  # by dimension; a march factorises often
_THIN = 0.003  # a layer that a first element may miss


class Start(NamedTuple):
    """A first space; and for a problem in time, elements of that which see the data too."""

    space: NodalSpace
    times: Partition


def initial_loads(residual: Residual) -> Iterator[Integrand]:
    for row, field in enumerate(residual.initial):
        if field is not None and not field.is_zero:
            yield from placed(Integrand(field, sp.S.One, row))


def first_space(equation: Equation, tol: float, context: Context) -> Start:
    assert equation.residual is not None
    residual, box = equation.residual, equation.box
    seen: list[dict[Partition, list[torch.Tensor]]] = [defaultdict(list) for _ in range(box.dim)]
    points: list[set[float]] = [set() for _ in box.space]
    parts, request = (
        [*residual.integrands, *initial_loads(residual)],
        Request.within(context, Budget(tol).source),
    )
    if equation.mesh:
        return Start(*first_mesh(equation, parts, tol, context))
    for axis, x in (entry for part in residual.integrands for entry in part.place.held):
        points[axis].update([x] * (0 < x < 1))
    singular = [set(entries) for entries in points]
    layers = np.ones((len(box.space), 2))
    for field, is_coefficient in _data(parts, equation).values():
        if is_coefficient:
            layers = np.minimum(layers, _layers(field, len(box.space)))
        function = field.separated(request)
        if function.error > 10 * tol:
            raise too_rough(field.name, function.error, context)
        for summand in () if function.is_constant or function.is_zero else function.summands():
            sites = zip(summand.axes, summand.partitions, mode_vectors(summand.train), strict=True)
            for axis, partition, vectors in sites:
                seen[axis][partition].append(vectors)
                if is_coefficient and axis in box.space and len(partition.corners) < 10:
                    singular[axis].update(partition.corners)
    data = [{p: triangle(torch.cat(blocks, 1)) for p, blocks in axis.items()} for axis in seen]
    dim, spaces = len(box.space), []
    max_degree = _MAX_DEGREES[box.timed][dim - 1]
    fluxes = (part for part in residual.integrands if any(j.axes for j in jets_in(part.law)))
    damped = box.space if box.timed else [axis for part in fluxes for axis in part.test]
    undamped = residual.periodic.difference(damped)
    for axis in box.space:
        interfaces = tuple(sorted(singular[axis])) if dim > 1 else ()
        space = HpSpace(Partition(degrees=(8 if dim < 3 else 5,)), interfaces)
        space = space.with_breaks(np.array(sorted(points[axis])), corners=True)
        for side, width in enumerate(layers[axis]):
            space = space.graded(side, width) if width < _THIN else space
        space = space.resolving(data[axis], tol) if data[axis] else space
        spaces.append(bounded(space, max_degree, axis in undamped))
    times = Partition()
    if box.timed and data[-1]:
        times = seeing(Partition.at(x for part in data[-1] for x in part.corners), data[-1], tol)
    extra = 0.1 if residual.is_linear else 0.5
    settings = residual.periodic, extra, max_degree, context.focus, undamped
    return Start(HpProduct(Box.of(box.axes[:dim]), spaces, *settings), times)


def _layers(coefficient: Field, dim: int) -> np.ndarray:
    """For each axis and side, the distance from the face within which a coefficient that nearly
    vanishes there grows fourfold. A flux is smooth, so the solution has a layer of that width."""
    widths, distances = np.ones((dim, 2)), np.r_[0.0, 4.0 ** -np.arange(14, 1, -1)]
    middle = np.full((len(distances), len(coefficient.axes)), 0.382)
    for k, axis in enumerate(coefficient.axes):
        for side in (0, 1) if axis < dim else ():
            points = middle.copy()
            points[:, k] = abs(side - distances)
            sizes = abs(coefficient.sample(points, check=False))
            # One that does vanish there has grown at once, and needs no boundary condition.
            if (grown := np.argmax(sizes > 4 * sizes[0])) > 1 and sizes[0] > 1e-13 * sizes.max():
                widths[axis, side] = distances[grown]
    return widths


def _data(parts: list[Integrand], equation: Equation) -> dict[object, tuple[Field, bool]]:
    """Each field on its place, without its poles; and whether it multiplies a derivative."""
    probe, found = Probe(equation.domain, equation.box, {}, 0.0), {}
    for part in parts:
        inner = () if part.is_linear else fields_in(part.law, lambda s: s.name.startswith("∂"))
        for field in (part.field, *(Expression(e, equation.box, "A term") for e in inner)):
            if held := {axis: x for axis, x in part.place.held if axis in field.axes}:
                field = field.held(held)
            if field.axes and (part.test or field.key not in found):
                found[field.key] = _tamed(field, probe), bool(part.test)
    return found


def _tamed(field: Field, probe: Probe) -> Field:
    """The field times the powers of the distance that keep it bounded on the faces. Gauss nodes
    take a pole as it is."""
    if not isinstance(field, Expression):
        return field
    box, factors = field.box, []
    for (axis, side), order in probe.irregular_faces(field.expr).items():
        factors.append(
            (box.x[axis] - box.intervals[axis][side]) ** max(0, math.ceil(-min(order, 0) - 0.02))
        )
    return (
        field
        if sp.Mul(*factors) == 1
        else Expression(sp.Mul(field.expr, *factors), box, field.name)
    )
