"""Central differences of a whole computation, for what has no adjoint."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import sympy as sp
from torch import Tensor

from tnpde.core.functions.autograd import Dependence
from tnpde.core.functions.function import Function
from tnpde.core.limits import AccuracyError
from tnpde.solver.algorithms.adjoint import Bindings


def _log_size(value: Function | Tensor) -> float:
    return float(value.log_norm() if isinstance(value, Function) else value.norm().log())


class Differences:
    """``compute`` takes numbers and a tolerance, and gave ``result`` for those of ``bindings``."""

    def __init__(
        self,
        bindings: Bindings,
        compute: Callable[[dict[sp.Symbol, float], float], Any],
        result: Any,
        tol: float,
    ) -> None:
        self.bindings, self._result, self._tol = bindings, result, tol
        self._moved = cache(
            lambda symbol, step: compute(
                bindings.numbers | {symbol: bindings.numbers[symbol] + step}, tol
            )
        )

    def quotient(self, index: int, pick: Callable[[Any], Any]) -> Any:
        """The derivative of a function or a tensor that is picked from the result.

        A number's own size says little about the scale on which it acts. So the step is changed
        until the two sides differ by more than their errors, and lie nearly on a line.
        """
        symbol, centre = self.bindings.symbols[index], pick(self._result)
        aim = (self._tol / 30) ** (1 / 3)  # balances the quotient's own error with the results'
        size = abs(self.bindings.numbers[symbol])
        step, widest, quotient = aim * (size or 1.0), aim * max(size, 1.0), None
        for _ in range(10):
            try:
                below, above = (pick(self._moved(symbol, own)) for own in (-step, step))
            except (ValueError, AccuracyError):  # the step has left the problem's range
                if quotient is not None:
                    break
                step = widest = step / 16
                continue
            before, quotient = quotient, (above - below) / (2 * step)
            if before is not None and _log_size((quotient - before) / aim**2) < _log_size(before):
                break
            scale = max(map(_log_size, (centre, above, below)))
            rise, bend = (
                math.exp(_log_size(own) - scale)
                for own in (above - below, above + below - 2 * centre)
            )
            if bend > max(6 * aim * rise, 4 * self._tol):
                step = widest = step * min(max(2 * aim * rise / bend, 1 / 64), 1 / 4)
            elif rise > 10 * aim:
                step = widest = step * 3 * aim / rise
            elif rise < aim / 30 and step < widest / 4:
                step = min(widest, step * aim / max(rise, self._tol / 10))
            else:
                break
        if quotient is None:
            raise AccuracyError(
                f"There is no gradient for {symbol}: the problem has no solution on one side of "
                f"{self.bindings.numbers[symbol]:g}. Move it, or detach its tensor."
            )
        return quotient

    def of(self, pick: Callable[[Any], Function]) -> Dependence:
        """That of a function which is picked from the result."""
        return _Quotients(self, pick)


class _Quotients(Dependence):
    def __init__(self, differences: Differences, pick: Callable[[Any], Function]) -> None:
        self.tensors = differences.bindings.tensors
        self._tangents = cache(lambda index: differences.quotient(index, pick))

    def tangent(self, index: int) -> Function:
        return self._tangents(index)
