"""Boundary data in separated form. Only their values on the faces count."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from tnpde.core.fields.cross import Request
from tnpde.core.functions.separated import Separated
from tnpde.core.limits import AccuracyError
from tnpde.core.spaces.box import Face
from tnpde.core.spaces.laws import quantiles
from tnpde.solver.problems.conditions import FaceField


class Trace(NamedTuple):
    """A function that agrees with the data on some faces."""

    function: Separated
    faces: list[Face]
    name: str


def separated_traces(data: Sequence[FaceField], request: Request) -> list[Trace]:
    """The data that are not zero.

    One train for many faces is far cheaper than one for each, but the data may be singular or
    undefined inside the box, or jump at its edge. So it is tried, and checked on the faces.
    """
    traces, rng = [], np.random.default_rng(request.seed)
    for field, faces in data:
        if not field.axes:
            traces.append(Trace(field.separated(request), faces, field.name))
            continue
        points, values = _samples(FaceField(field, faces), request.seed)
        if len(faces) > 6 or (field.blur and len(faces) > 1):
            whole = _whole(FaceField(field, faces), points, values, request)
            if whole is not None:
                traces.append(Trace(whole, faces, field.name))
                continue
        # On one face, the data may be only the rounding error of a formula that vanishes there.
        inner = quantiles(field.box.laws_of(field.axes), rng.random(points.shape) * 0.9 + 0.05)
        inside = field.sample(inner, check=False)
        size = np.median(abs(inside[np.isfinite(inside)])) if np.isfinite(inside).any() else 0.0
        floored = replace(request, floor=1e-15 * min(size, 1e15 * abs(values).max()))
        for face in faces:
            traces.append(Trace(field.held(dict([face])).separated(floored), [face], field.name))
            if traces[-1].function.error > max(1e4 * request.tol, 1e-3):
                return traces  # the solver will refuse this, so the other faces can wait
    return [trace for trace in traces if not trace.function.is_zero]


def _samples(given: FaceField, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Random points on the faces, in the field's axes, and the data there."""
    field, faces = given
    each = max(2, 1000 // len(faces))
    points = np.random.default_rng(seed).random((len(faces), each, len(field.axes)))
    column = {axis: k for k, axis in enumerate(field.axes)}
    for rows, (axis, side) in zip(points, faces, strict=True):
        if axis in column:
            rows[:, column[axis]] = side
    points = quantiles(field.box.laws_of(field.axes), points.reshape(-1, len(field.axes)))
    return points, field.sample(points)


def _whole(
    given: FaceField, points: np.ndarray, values: np.ndarray, request: Request
) -> Separated | None:
    try:
        whole = given.field.separated(replace(request, tol=request.tol / 10))
    except (ValueError, AccuracyError):
        return None
    fitted = whole.over(given.field.axes)(torch.from_numpy(points)).numpy()
    size = max(abs(values).max(), math.exp(min(whole.log_norm, 700)) * 1e-2) or 1.0
    misfit = abs(fitted - values).max() / size
    if misfit > max(10 * request.tol, 1e-12, 30 * given.field.blur) or whole.error > max(
        request.tol, 1e-11
    ):
        return None
    return whole
