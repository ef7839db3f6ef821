"""The numbers that a verb's ``values`` give to the free symbols of a problem."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import sympy as sp
import torch
from torch import Tensor

from tnpde.core.fields import jumps
from tnpde.core.spaces.box import Box
from tnpde.solver.problems.equation import Problem
from tnpde.solver.problems.nonlinearity import U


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
            unreal = value.is_complex() if isinstance(value, Tensor) else np.iscomplexobj(value)
            if unreal or isinstance(value, str) or not hasattr(value, "__float__") or size != 1:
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

    def check_differentiable(self, problem: Problem, box: Box | None = None) -> None:
        """Refuse a problem of whose dependence on the tensors a gradient would miss a part.
        ``box`` is the one with time, for a problem in time."""
        if not self.tensors:
            return
        equation, box = problem.equation, box or problem.equation.box
        problem.bound(self.numbers, box)  # any symbol without a number is named first
        for symbol in self.symbols:
            for field in problem.fields:
                field.check_smooth(symbol, self.numbers, box)
            if term := equation.nonlinearity:
                jumps.check_fixed(term.expr, symbol, self.numbers, box, "the nonlinearity", U)
        point = np.full((1, box.dim), 0.381966)
        if equation.mesh:
            point[0, : equation.mesh.dim] = equation.mesh.cells.corners[0].mean(0)
        for field in problem.fields if torch.is_grad_enabled() else ():
            inside = _leaves(field.recorded(point, box))
            for symbol, tensor in zip(self.symbols, self.tensors, strict=True):
                if inside and inside & _leaves([tensor]):
                    raise ValueError(
                        f"{field.name} is a callable that depends on the same tensor as "
                        f"values[{symbol}], and no gradient flows through a callable. Write it in "
                        f"SymPy with {symbol}, or detach the tensor inside it."
                    )

    def rates(self, problem: Problem, sign: float) -> list[Problem]:
        """The problem's derivative with respect to each symbol that wants a gradient."""
        return [problem.rate(symbol, sign).substituted(self.numbers) for symbol in self.symbols]


def _leaves(tensors: list[Tensor]) -> set[int]:
    """The identities of the tensors in which their autograd graphs start."""
    nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen: set[Any] = {None}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes.extend(earlier for earlier, _ in node.next_functions)
    leaves = [node.variable for node in seen if hasattr(node, "variable")]
    return {id(leaf) for leaf in (*leaves, *tensors) if leaf.is_leaf}
