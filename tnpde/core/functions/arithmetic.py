"""Sums and products of functions: which operands fit, and how gradients pass through.

An ``operation`` is ``add`` or ``multiply``.
"""

from __future__ import annotations

import math
import numbers
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy as sp
from torch import Tensor

from tnpde.core.functions.autograd import Known, Link, chained
from tnpde.core.functions.separated import Separated, multiply

if TYPE_CHECKING:
    from tnpde.core.functions.function import Function


def scalar(value: Any) -> float | None:
    """The value of a Python, NumPy, torch or SymPy scalar; None for anything else."""
    zero_dimensional = isinstance(value, Tensor | np.ndarray) and value.ndim == 0
    symbolic = isinstance(value, sp.Expr) and value.is_number
    if not (isinstance(value, numbers.Real) or zero_dimensional or symbolic):
        return None
    if not math.isfinite(number := float(value.detach() if isinstance(value, Tensor) else value)):
        raise ValueError(f"A Function cannot be combined with {number}.")
    return number


def with_number(u: Function, other: Any, operation: Any) -> Function:
    if (number := scalar(other)) is None:
        if isinstance(other, sp.Expr):
            raise TypeError(f"A Function does not combine with {other}. Use tn.fit({other}, box).")
        return NotImplemented
    if operation is multiply:
        result = u.rescaled(number).linked(chained(u.links, lambda f: f * number, number))
        derivative = u.detach()
    else:
        derivative = u.of(u.box, Separated.constant(), range(u.box.dim))
        result = u + derivative * number
    if isinstance(other, Tensor) and other.requires_grad:
        return result.linked([*result.links, Link([other], lambda: Known(derivative))])
    return result


def with_function(u: Function, v: Function, operation: Any) -> Function:
    first, second = u.detach(), v.detach()
    if operation is multiply:
        links = chained(u.links, second.__mul__) + chained(v.links, first.__mul__)
    elif first.box == second.box and first.axes == second.axes:
        links = [*u.links, *v.links]
    else:  # a change of one operand must take on the axes of the other
        links = chained(u.links, (0 * second).__add__) + chained(v.links, (0 * first).__add__)
    return _paired(first, second.to(u.device), operation).linked(links)


def _paired(u: Function, v: Function, operation: Any) -> Function:
    if u.on_mesh or v.on_mesh:
        return u.joined(v, operation) if u.on_mesh else v.joined(u, operation)
    for first, second in ((u, v), (v, u)):
        if (moved := second.on(first.box)) is not None:
            return first.joined(moved, operation)
    raise ValueError(f"The functions live on {u.box} and {v.box}.")
