"""The terms of a semilinear equation at an iterate, in separated form."""

import math
from dataclasses import replace

import numpy as np
import sympy as sp
import torch

from tnpde.core.fields.cross import Request, cross
from tnpde.core.fields.field import Expression, Field, Stored, separated_source
from tnpde.core.functions.separated import Separated, add, multiply
from tnpde.core.spaces.box import Box
from tnpde.core.spaces.partition import Partition
from tnpde.solver.problems.nonlinearity import Nonlinearity, U

_PRODUCT_RANK = 300  # past this, cross approximation is the quicker


def composed(expr: sp.Expr, u: Separated, box: Box, request: Request) -> Separated:
    """``expr`` at ``U = u``. A polynomial of low rank follows by Horner's rule."""
    if expr.is_polynomial(U) and sp.degree(expr, U) <= 8:
        first, *rest = (
            Expression(coefficient, box, "nonlinearity").separated(request)
            for coefficient in sp.Poly(expr, U).all_coeffs()
        )
        total, slack = first, request.tol / 10
        for coefficient in rest:
            if max(total.single.train.ranks) * max(u.train.ranks) > _PRODUCT_RANK:
                break
            total = add([multiply([total, u]).rounded(slack).trimmed(slack), coefficient])
        else:
            return replace(total, error=max(total.error, slack))
    axes = tuple(sorted({*u.axes, *(box.axis(symbol) for symbol in expr.free_symbols - {U})}))
    whole = u.over(axes)

    def sample(unit: np.ndarray) -> np.ndarray:
        points = np.zeros((len(unit), box.dim))
        points[:, axes] = box.from_unit(unit, axes)
        values = whole(torch.from_numpy(np.array(unit))).numpy()
        return Nonlinearity(expr).at(box, points.T, values, math.exp(min(u.log_norm, 700)))

    starts = [
        Partition(part.breaks, (0,) * len(part.degrees), part.corners, box.laws[axis])
        for axis, part in zip(axes, whole.partitions, strict=True)
    ]
    return cross(sample, axes, starts, request, np.empty((0, len(axes))))


class Remainder(Stored):
    """``g - N(u) + J u``, in separated form as closely as it is asked for."""

    def __init__(self, source: Field, expr: sp.Expr, u: Separated, slope: Separated) -> None:
        self.box = source.box
        self.name = "The source with the nonlinearity"
        self.axes = ()
        self.key = id(self)
        self._source, self._expr, self._u, self._slope = source, expr, u, slope

    def _separate(self, request: Request) -> Separated:
        request = replace(request, tol=max(request.tol / 4, 1e-14))
        nonlinear = composed(self._expr, self._u, self.box, request).scaled(-1)
        parts = [
            separated_source(self._source, request),
            nonlinear,
            multiply([self._slope, self._u]),
        ]
        total = add(parts).single
        return replace(
            total.rounded(request.tol).trimmed(request.tol), error=total.error + 2 * request.tol
        )
