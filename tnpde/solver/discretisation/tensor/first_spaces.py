"""The space with which an axis starts, from what the operator alone says of the solution."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import exprel

from tnpde.core.functions.separated import Separated
from tnpde.core.limits import MAX_FEATURES, AccuracyError
from tnpde.core.spaces import legendre
from tnpde.core.spaces.hp import DiscontinuousSpace, FourierSpace, HpSpace
from tnpde.core.spaces.partition import Partition
from tnpde.core.spaces.space import NestedSpace
from tnpde.solver.discretisation.tensor.direct import MAX_UNKNOWNS
from tnpde.solver.problems.splitting import AxisForm
from tnpde.solver.problems.weak_form import WeakForm

_ELEMENT_CONTRAST = 1e3  # of the diffusion within one element of a first space
_ELEMENT_PHASE = 36  # the radians of a wave within one element of a first space
_TABLE, _STRONG_JUMP = 10, 5.0  # corners on an axis, and the factor across one
_MAX_BISECTED = 400  # functions, past which a first space follows a contrast no further


def first_space(form: WeakForm, axis_form: AxisForm, axis: int, depth: float) -> NestedSpace:
    """What the operator alone says: where its layers are, and how short its waves."""
    if axis not in form.box.space:
        degree = 1 if axis in form.box.random else 5
        return DiscontinuousSpace.first(form.box.laws[axis], degree)
    coupling = (c for _, c, _ in form.terms if c is not None and not form.separable)
    found = (_interfaces(c, axis) for c in set(coupling) if axis in c.axes and len(c.axes) > 1)
    elements = HpSpace(Partition(degrees=(6,)), tuple({x for xs in found for x in xs}))
    diffusion, largest = axis_form.extremes(trial=1, test=1)
    diffusion = max(diffusion, 1e-300)
    if largest > _ELEMENT_CONTRAST * diffusion:
        elements = _of_bounded_contrast(elements, axis_form)
    drift, local = (axis_form.coefficient(1, test, axis_form.nodes) for test in (0, 1))
    peclet, periodic = drift / local.clip(min=diffusion), axis in form.boundary.periodic
    for side, steepest in enumerate((-peclet.min(), peclet.max())):
        if steepest > 20 and not periodic:
            elements = elements.graded(side, 8 / steepest)
    space: NestedSpace = FourierSpace(4, elements) if periodic else elements
    if depth > 0 and (wavenumber := _wavenumber(axis_form, depth)) > 6:
        limit = MAX_UNKNOWNS[0] if form.box.dim == 1 else MAX_FEATURES
        if wavenumber > limit / 2:
            raise AccuracyError(
                f"The reaction makes {wavenumber / 2 / math.pi:.3g} wavelengths along "
                f"x{axis}, too many for the limit of {limit:,} basis functions. Use a "
                f"smaller domain."
            )
        if periodic and wavenumber < 500:
            return FourierSpace(math.ceil(wavenumber / 5) + 4, elements)
        space = _with_waves(elements, wavenumber)
    return space


def _interfaces(coefficient: Separated, axis: int) -> Sequence[float]:
    """The corners of a coefficient along an axis. Of the many in a table, only those across which
    it jumps by a large factor, since the singularities at the others are weak."""
    site = coefficient.axes.index(axis)
    corners = np.array((part := coefficient.partitions[site]).corners)
    if len(corners) < _TABLE or len(coefficient.axes) > 2:
        return part.corners
    first, second = coefficient.train.plain()[0]
    along, across = [first[0].numpy(), second[:, :, 0].T.numpy()][:: -1 if site else 1]
    other = coefficient.partitions[1 - site]
    across = legendre.sparse_at_nodes(other, other) @ across
    below, above = (
        abs(legendre.sparse_values(part, corners + step) @ along @ across.T)
        for step in (-1e-13, 1e-13)
    )
    strong = np.maximum(below, above) > _STRONG_JUMP * np.minimum(below, above)
    return corners[strong.any(1)].tolist()


def _wavenumber(form: AxisForm, depth: float) -> float:
    """Twice the WKB phase across an axis, or its largest local wavenumber if that is less, where
    the potential of all the axes is ``depth`` below zero at its lowest."""
    diffusion, potential = form.potential
    heights, roots = np.sqrt((depth + potential.min() - potential).clip(min=0)), np.sqrt(diffusion)
    # The logarithmic mean integrates 1 / √a exactly where the diffusion vanishes like x².
    means = roots[:-1] * exprel(np.diff(np.log(roots)))
    twice = ((heights[:-1] + heights[1:]) / means) @ np.diff(form.nodes)
    return float(min((heights / roots).max(), twice))


def _with_waves(space: HpSpace, wavenumber: float) -> HpSpace:
    """The space, with the elements and the degrees for eight digits of a wave."""
    count = math.ceil(wavenumber / _ELEMENT_PHASE)
    part = space.with_breaks(np.arange(1, count) / count, corners=False).partition
    phases = wavenumber * part.widths / 2  # the Legendre coefficients fall only past this degree
    degrees = np.maximum(part.degrees, np.ceil(phases + 6 * np.cbrt(phases))).astype(int)
    return replace(space, partition=replace(part, degrees=tuple(degrees.tolist())))


def _of_bounded_contrast(space: HpSpace, form: AxisForm) -> HpSpace:
    """The space, bisected until the diffusion varies by a bounded factor within each element.

    The flux is smooth, so the solution varies as the reciprocal of the diffusion does. Where the
    diffusion nearly vanishes that makes a layer, which two levels could both miss.
    """
    corners = [x for _, c, _ in form.terms if c is not None for x in c.partitions[0].corners]
    space = space.with_breaks(np.array(corners), corners=True)
    floor = 1e-14 * form.extremes(1, 1)[1]
    while True:
        part = space.partition
        x = np.array(part.breaks[:-1])[:, None] + np.outer(
            part.widths, np.linspace(1e-6, 1 - 1e-6, 17)
        )
        values = form.coefficient(1, 1, x.ravel()).reshape(x.shape).clip(min=floor)
        steep = (values.max(1) > _ELEMENT_CONTRAST * values.min(1)) & (part.widths > 1e-7)
        if not steep.any() or space.size > _MAX_BISECTED:
            return space
        space = space.with_breaks(x[steep, 8], corners=False)
