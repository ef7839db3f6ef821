"""The numbers that a verb's ``values`` give to the free symbols of a problem."""

import math
from collections.abc import Mapping
from typing import Any

import sympy as sp
from torch import Tensor

from tnpde.solver.problems.equation import Problem


class Bindings:
    """The ``numbers`` of ``values``, and the ``symbols`` whose ``tensors`` want gradients."""

    def __init__(self, values: Mapping[Any, Any] | None, taken: Any = ()) -> None:
        if not isinstance(values, Mapping | None):
            raise TypeError(
                f"values must be a dict from symbols to numbers or tensors, not {values!r:.60}."
            )
        self.numbers: dict[sp.Symbol, float] = {}
        self.symbols: list[sp.Symbol] = []
        self.tensors: list[Tensor] = []
        for symbol, value in (values or {}).items():
            if not isinstance(symbol, sp.Symbol) or symbol in taken:
                raise TypeError(f"values binds SymPy symbols that are no axes, not {symbol!r}.")
            size = value.numel() if isinstance(value, Tensor) else getattr(value, "size", 1)
            if isinstance(value, str) or not hasattr(value, "__float__") or size != 1:
                raise TypeError(f"values[{symbol}] must be one real number, not {value!r:.60}.")
            self.numbers[symbol] = float(value.item() if hasattr(value, "item") else value)
            if not math.isfinite(self.numbers[symbol]):
                raise ValueError(f"values[{symbol}] is {self.numbers[symbol]}; it must be finite.")
            if isinstance(value, Tensor) and value.requires_grad:
                self.symbols.append(symbol)
                self.tensors.append(value)

    def constant(self, verb: str) -> "Bindings":
        """These bindings, for a verb through which no gradient flows."""
        if self.tensors:
            raise ValueError(
                f"No gradient flows through {verb} to values[{self.symbols[0]}]. Detach it."
            )
        return self

    def check_differentiable(self, problem: Problem) -> None:
        """Refuse a problem of whose dependence on the tensors a gradient would miss a part."""
        for field in problem.fields if self.tensors else ():
            for symbol in field.free_symbols.intersection(self.symbols):
                field.check_smooth(symbol)

    def rates(self, problem: Problem, sign: float) -> list[Problem]:
        """The problem's derivative with respect to each symbol that wants a gradient."""
        return [problem.rate(symbol, sign).substituted(self.numbers) for symbol in self.symbols]
