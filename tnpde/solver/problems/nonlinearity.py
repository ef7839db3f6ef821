"""The term ``N(u)`` of a semilinear equation."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import Any

import sympy as sp

from tnpde.core.functions.fields import Expression, Values
from tnpde.core.spaces.box import Box

U = sp.Dummy("u", real=True)


@dataclass(frozen=True)
class Nonlinearity:
    """An expression in ``U``, which may hold the symbols of any field as well."""

    expr: sp.Expr

    @classmethod
    def of(cls, function: Any, box: Box) -> Nonlinearity | None:
        if function is None:
            return None
        advice = "nonlinearity must be a function of one SymPy symbol, such as lambda u: sp.exp(u)"
        if not callable(function) or (
            isinstance(function, sp.Expr) and not isinstance(function, sp.Lambda)
        ):
            raise TypeError(f"{advice}, not {function!r:.60}.")
        try:
            expr = function(U)
        except (TypeError, AttributeError) as error:
            raise TypeError(f"{advice}, but it raised: {error}") from error
        if not isinstance(expr, sp.Expr | numbers.Real):
            raise TypeError(f"{advice}, but it returned {expr!r:.60}.")
        return None if expr == 0 else cls(sp.sympify(expr, strict=True))

    def substituted(self, values: Values) -> Nonlinearity:
        return Nonlinearity(self.expr.xreplace({key: sp.Float(x) for key, x in values.items()}))

    def bound(self, box: Box, values: Values) -> Nonlinearity:
        result = self.substituted(values)
        Expression(sp.Add(*result.expr.free_symbols - {U}), box, "nonlinearity").check_symbols()
        return result

    def rate(self, symbol: sp.Symbol) -> Nonlinearity:
        return Nonlinearity(self.expr.diff(symbol))
