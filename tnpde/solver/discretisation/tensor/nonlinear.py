"""The terms of a semilinear equation at an iterate, in separated form."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import sympy as sp
import torch
from sympy.logic.boolalg import Boolean
from torch import Tensor

from tnpde.core.fields.cross import Request, cross
from tnpde.core.fields.field import Expression, Field, Stored, separated_source
from tnpde.core.functions.separated import Separated, add, multiply
from tnpde.core.spaces.box import Box
from tnpde.core.spaces.partition import union
from tnpde.core.tensors.evaluation import on_fibres
from tnpde.solver.problems.nonlinearity import Nonlinearity, U

_MAX_DEGREE = 8
_PRODUCT_RANK = 300  # past this, cross approximation is the quicker


def _coefficients(expr: sp.Expr) -> list[sp.Expr]:
    """The factors of the powers of ``U``, from the highest, in a polynomial of low degree; or none.
    They come from derivatives: ``sp.Poly`` would expand ``exp(-1e8 (x - 1)²)``, and so lose it."""
    found: list[sp.Expr] = []
    for power in range(_MAX_DEGREE + 1 if expr.is_polynomial(U) else 0):
        found.insert(0, expr.xreplace({U: sp.S.Zero}) / math.factorial(power))
        if (expr := expr.diff(U)) == 0:
            return found
    return []


def fields_in(expr: sp.Basic, is_unknown: Callable[[sp.Symbol], bool]) -> Iterator[sp.Expr]:
    """The largest parts of an expression that vary from place to place, and with no unknown."""
    known = not any(map(is_unknown, expr.free_symbols))
    if isinstance(expr, sp.Expr) and known:
        yield from [expr] * bool(expr.free_symbols)
    elif isinstance(expr, Boolean) and known:
        yield from [sp.Piecewise((1, expr), (0, True))] * bool(expr.free_symbols)
    else:
        for part in expr.args:
            yield from fields_in(part, is_unknown)


def composed(expr: sp.Expr, u: Separated, box: Box, request: Request) -> Separated:
    """``expr`` at ``U = u``. A polynomial of low rank follows by Horner's rule."""
    if coefficients := _coefficients(expr):
        first, *rest = (Expression(c, box, "nonlinearity").separated(request) for c in coefficients)
        total, slack = first, request.tol / 10
        for coefficient in rest:
            if max(total.single.train.ranks) * max(u.train.ranks) > _PRODUCT_RANK:
                break
            total = add([multiply([total, u], slack), coefficient])
        else:
            return replace(total, error=max(total.error, slack))
    axes = tuple(sorted({*u.axes, *(box.axis(symbol) for symbol in expr.free_symbols - {U})}))
    whole = u.over(axes)

    def at(unit: Sequence[np.ndarray], values: Tensor) -> np.ndarray:
        lines = dict(zip(axes, unit, strict=True))
        coordinates = (
            box.from_unit(lines[k][..., None], [k])[..., 0] if k in lines else np.zeros(())
            for k in range(box.dim)
        )
        size = math.exp(min(u.log_norm, 700))
        return Nonlinearity(expr).at(box, coordinates, values.numpy(), size)

    def sample(unit: np.ndarray) -> np.ndarray:
        return at(list(unit.T), whole(torch.from_numpy(np.array(unit))))

    def on_grid(unit: list[np.ndarray]) -> np.ndarray:
        values = on_fibres(whole.train, [torch.from_numpy(np.array(x)) for x in unit], whole.bases)
        return np.array(np.nan) if values is None else at(unit, values)

    # The fibres start on elements that show the iterate and every field, and pass their peaks.
    parts, hints = [whole], [np.empty((0, len(axes)))]
    for field in (
        Expression(part, box, "nonlinearity") for part in dict.fromkeys(fields_in(expr, U.__eq__))
    ):
        parts.append(field.separated(request).over(axes))
        hints.append(np.tile(whole.peak(), (len(peaks := field.hints()), 1)))
        hints[-1][:, np.searchsorted(axes, field.axes)] = peaks
    starts = [
        replace(union(*column).with_degrees(lambda degree: 0), law=box.laws[axis])
        for axis, *column in zip(axes, *(part.partitions for part in parts), strict=True)
    ]
    return cross(sample, axes, starts, request, np.concatenate(hints), on_grid=on_grid)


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
            multiply([self._slope, self._u], request.tol / 10),
        ]
        total = add(parts).single
        return replace(
            total.rounded(request.tol).trimmed(request.tol), error=total.error + 2 * request.tol
        )
