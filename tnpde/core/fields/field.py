"""Fields: the numbers, expressions, callables and functions that users write."""

from __future__ import annotations

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import sympy as sp
import torch
from sympy.core.relational import Relational
from torch import Tensor

from tnpde.core.fields import expressions
from tnpde.core.fields.cross import Request, cross
from tnpde.core.fields.separation import Separator
from tnpde.core.functions.function import Function
from tnpde.core.functions.separated import Separated
from tnpde.core.limits import AccuracyError
from tnpde.core.spaces.box import TIME, Box

Values = Mapping[sp.Symbol, float]


class Field(ABC):
    """A real function of some ``axes`` of a box. ``name`` is what messages call it."""

    box: Box
    name: str
    axes: tuple[int, ...]
    key: Hashable  # equal for fields that are the same function
    blur = 0.0  # the relative error up to which its separated form stands for it
    _kept: tuple[float, Separated] | None = None

    @abstractmethod
    def sample(self, unit: np.ndarray, check: bool = True) -> np.ndarray:
        """Values at points ``(N, len(axes))`` of the unit box. Unless ``check`` is off, one that
        is not finite is an error."""

    @abstractmethod
    def held(self, unit: Mapping[int, float]) -> Field:
        """The field with some axes held at these coordinates of the unit box."""

    @abstractmethod
    def bound(self, box: Box, values: Values) -> Field:
        """The field on a box that may have an axis of time too, with numbers for some symbols."""

    @abstractmethod
    def _separate(self, request: Request) -> Separated: ...

    @property
    def free_symbols(self) -> set[sp.Symbol]:
        """The symbols that are no axes, and that a verb must bind."""
        return set()

    def rate(self, symbol: sp.Symbol) -> Field:
        """The derivative with respect to a free symbol."""
        return Expression(sp.Integer(0), self.box, self.name)

    def check_smooth(self, symbol: sp.Symbol) -> None:  # noqa: B027
        """Refuse a free symbol with respect to which ``rate`` would miss something."""

    def check_symbols(self) -> None:
        if TIME in self.free_symbols:
            raise ValueError(f"{self.name} depends on tn.t, which only tn.evolve knows.")
        if self.free_symbols:
            names = ", ".join(sorted(map(str, self.free_symbols))[:5])
            raise ValueError(
                f"{self.name} has the free symbol {names}, "
                f"which is not an axis of {self.box}. Take symbols from box.x, where an equal "
                f"name is not enough, or bind it with values=."
            )

    @property
    def is_zero(self) -> bool:
        """Whether the field is known to vanish without sampling it."""
        return False

    @property
    def is_separable(self) -> bool:
        """Whether the separated form follows without cross approximation."""
        return False

    def hints(self) -> np.ndarray:
        """Points ``(N, len(axes))`` at which the field is known to have a narrow feature."""
        return np.empty((0, len(self.axes)))

    def switches(self) -> list[tuple[Field, bool]]:
        """Fields of space alone at whose zeros this one is known to kink, or if True to jump."""
        return []

    def addends(self) -> list[Field]:
        """Fields of one axis each that sum to this one, if it shows any; or else itself."""
        return [self]

    def separated(self, request: Request) -> Separated:
        """The field in separated form, on the CPU. It carries its error, which the caller must
        judge. The most accurate one so far is kept."""
        if self._kept is None or min(self._kept[0], self._kept[1].error) > request.tol:
            result = self._separate(request)
            if request.deadline.passed:
                return result
            self._kept = request.tol, result
        return self._kept[1]

    def at(self, unit: Tensor) -> Tensor:
        """Values at points ``(N, d)`` of the unit box, with their dtype and device."""
        columns = unit.detach().cpu().double().numpy()[:, list(self.axes)]
        return torch.from_numpy(np.array(self.sample(columns))).to(unit)

    def _checked(self, values: np.ndarray, axes: tuple[int, ...], points: np.ndarray) -> np.ndarray:
        if not np.isfinite(values).all():
            row = int(np.argmin(np.isfinite(values)))
            place = f" at {self.box.describe(axes, points[row])}" if axes else ""
            what = "NaN" if np.isnan(values[row]) else values[row]
            raise ValueError(f"{self.name} is {what}{place}; it must be real and finite.")
        return values


class Expression(Field):
    """A number, or a SymPy expression in the box's symbols."""

    def __init__(self, expr: sp.Expr, box: Box, name: str) -> None:
        self.expr, self.box, self.name, self.key = expr, box, name, expr
        symbols = expr.free_symbols
        self._free_symbols = {symbol for symbol in symbols if symbol not in box.axis_of}
        self.axes = tuple(sorted(box.axis_of[s] for s in symbols if s in box.axis_of))
        if not symbols and not (expr.is_extended_real and expr.is_finite):
            self.sample(np.empty((1, 0)))

    @property
    def is_zero(self) -> bool:
        return bool(self.expr.is_Number and self.expr.is_zero)

    @property
    def is_separable(self) -> bool:
        self.check_symbols()
        return Separator(self.box, self._sample, Request()).separable(self.expr)

    def sample(self, unit: np.ndarray, check: bool = True) -> np.ndarray:
        return self._sample(self.expr, self.axes, unit, check)

    def _sample(
        self, expr: sp.Basic, axes: tuple[int, ...], unit: np.ndarray, check: bool = True
    ) -> np.ndarray:
        self.check_symbols()
        points = self.box.from_unit(unit, axes)
        columns = {self.box.x[axis]: column for axis, column in zip(axes, points.T, strict=True)}
        values = np.asarray(expressions.evaluate(expr, columns), dtype=np.float64)
        values = np.broadcast_to(values, len(unit))
        return self._checked(values, axes, points) if check else values

    def switches(self) -> list[tuple[Field, bool]]:
        space, found = (
            {self.box.x[axis] for axis in self.box.space},
            expressions.switches(self.expr),
        )
        return [
            (Expression(own, self.box, self.name), jumps)
            for own, jumps in found
            if set() < own.free_symbols <= space
        ]

    def addends(self) -> list[Field]:
        terms = Separator(self.box, self._sample, Request()).one_axis_terms(self.expr)
        return [Expression(term, self.box, self.name) for term in terms]

    @property
    def free_symbols(self) -> set[sp.Symbol]:
        return self._free_symbols

    def bound(self, box: Box, values: Values) -> Field:
        numbers = {symbol: _number(values[symbol]) for symbol in self.free_symbols & values.keys()}
        if box == self.box and not numbers:
            return self
        return Expression(self.expr.xreplace(numbers), box, self.name)

    def check_smooth(self, symbol: sp.Symbol) -> None:
        switches = self.expr.atoms(Relational, sp.Heaviside, sp.sign, sp.floor, sp.ceiling)
        if any(s.has(symbol) and s.free_symbols - self.free_symbols for s in switches):
            raise ValueError(
                f"{symbol} moves a jump of {self.name[0].lower() + self.name[1:]}, and no gradient "
                f"sees that. Smooth the jump, or detach the tensor."
            )

    def rate(self, symbol: sp.Symbol) -> Field:
        real = sp.Dummy(real=True)  # of a complex symbol, Abs has no derivative
        rate = self.expr.xreplace({symbol: real}).diff(real).xreplace({real: symbol})
        return Expression(rate, self.box, self.name)

    def held(self, unit: Mapping[int, float]) -> Field:
        (point,) = self.box.from_unit(np.array([list(unit.values())]), list(unit)).tolist()
        numbers = {self.box.x[axis]: _number(x) for axis, x in zip(unit, point, strict=True)}
        return Expression(self.expr.xreplace(numbers), self.box, self.name)

    def hints(self) -> np.ndarray:
        return Separator(self.box, self._sample, Request()).hints(self.expr)

    def _separate(self, request: Request) -> Separated:
        self.check_symbols()
        return Separator(self.box, self._sample, request)(self.expr)


class BlackBox(Field):
    """A callable from points ``(N, d)`` to values ``(N,)``, with some coordinates held."""

    def __init__(
        self,
        function: Callable[..., Any],
        box: Box,
        name: str,
        held: dict[int, float] | None = None,
    ) -> None:
        self.function, self.box, self.name, self._held = function, box, name, held or {}
        self.axes = tuple(axis for axis in range(box.dim) if axis not in self._held)
        self.key = (id(function), *self._held.items())
        self.noise = 0.0  # the rounding error of the dtype that the callable returns

    def sample(self, unit: np.ndarray, check: bool = True) -> np.ndarray:
        for axis in sorted(self._held):
            unit = np.insert(unit, axis, self._held[axis], axis=1)
        everywhere = tuple(range(self.box.dim))
        points = np.ascontiguousarray(self.box.from_unit(unit, everywhere))
        with np.errstate(all="ignore"):
            result = self.function(torch.from_numpy(points))
        values = np.asarray(result.detach().cpu() if isinstance(result, Tensor) else result)
        if values.dtype.kind not in "fiub":
            raise TypeError(f"{self.name} must return real numbers, not {values.dtype} values.")
        if values.shape not in ((), (len(unit),), (len(unit), 1)):
            raise ValueError(
                f"{self.name} must return one value for each of its {len(unit)} points, but "
                f"returned shape {values.shape}."
            )
        if values.dtype.kind == "f":
            self.noise = float(np.finfo(values.dtype).eps)
        values = np.broadcast_to(values.astype(np.float64).ravel(), len(unit))
        return self._checked(values, everywhere, points) if check else values

    def held(self, unit: Mapping[int, float]) -> Field:
        return BlackBox(self.function, self.box, self.name, {**self._held, **unit})

    def bound(self, box: Box, values: Values) -> Field:
        return self if box == self.box else BlackBox(self.function, box, self.name, self._held)

    def _separate(self, request: Request) -> Separated:
        first = self.sample(np.full((3, len(self.axes)), 0.381966))
        if not self.axes:
            return Separated.constant(first[0])
        request = replace(request, tol=max(request.tol, self.noise))
        return cross(self.sample, self.axes, self.box.whole(self.axes), request)


class Stored(Field):
    """A function that is in separated form already. It is taken to be exact."""

    def __init__(self, function: Separated, box: Box, name: str) -> None:
        self.function, self.box, self.name = replace(function.to("cpu"), error=0.0), box, name
        self.axes, self.key = function.axes, id(self)

    @property
    def is_separable(self) -> bool:
        return True

    def sample(self, unit: np.ndarray, check: bool = True) -> np.ndarray:
        return self.function(torch.from_numpy(np.array(unit))).numpy()

    def held(self, unit: Mapping[int, float]) -> Field:
        function = self.function
        for axis, x in unit.items():
            function = function.fixed(axis, x)
        return Stored(function, self.box, self.name)

    def bound(self, box: Box, values: Values) -> Field:
        return self if box == self.box else Stored(self.function, box, self.name)

    def _separate(self, request: Request) -> Separated:
        return self.function


class Slope(Field):
    """The derivative of a field along one axis."""

    def __init__(self, field: Field, axis: int) -> None:
        self.field, self.axis, self.key = field, axis, (field.key, axis)
        self.box, self.name, self.axes = field.box, field.name, field.axes

    def sample(self, unit: np.ndarray, check: bool = True) -> np.ndarray:
        function = self.separated(Request(1e-9)).over(self.axes)
        return function(torch.from_numpy(np.array(unit))).numpy()

    def held(self, unit: Mapping[int, float]) -> Field:
        return Stored(self.separated(Request()), self.box, self.name).held(unit)

    def bound(self, box: Box, values: Values) -> Field:
        return Slope(self.field.bound(box, values), self.axis)

    @property
    def free_symbols(self) -> set[sp.Symbol]:
        return self.field.free_symbols

    def rate(self, symbol: sp.Symbol) -> Field:
        return Slope(self.field.rate(symbol), self.axis)

    def _separate(self, request: Request) -> Separated:
        function = self.field.separated(replace(request, tol=max(request.tol / 100, 1e-13)))
        if function.jumps(self.axis):
            raise ValueError(
                f"{self.name} jumps along x{self.axis}, and this term needs its derivative. "
                f"Write second derivatives in divergence form, with Term(outer=...)."
            )
        return function.derivative(self.axis).scaled(1 / self.box.lengths[self.axis]).trimmed()


def _number(value: float) -> sp.Expr:
    """Whole numbers stay exact, so that SymPy knows ``sin(π x)`` to vanish at them."""
    return sp.Integer(value) if value.is_integer() else sp.Float(value)


def as_field(value: Any, box: Box, name: str) -> Field:
    """The field that a user means by ``value``. Text is never evaluated."""
    if isinstance(value, Field) and value.box == box:
        return value
    if isinstance(value, Function):
        if value.links and torch.is_grad_enabled():
            raise ValueError(
                f"{name} depends on tensors, but a field passes no gradient. Use its detach()."
            )
        if not value.on_mesh and (moved := value.on(box)) is not None:
            return Stored(moved.compact.trimmed(), box, name)
        live = [value.box.axes[axis] for axis in value.axes]
        if value.on_mesh and set(live[len(value.box.space) :]) <= set(box.axes):
            columns = [box.axis(value.box.x[axis]) for axis in value.axes]
            return BlackBox(lambda points: value(points[:, columns]), box, name)
    if isinstance(value, Field | Function):
        raise ValueError(f"{name} lives on {value.box}, but the domain is {box}.")
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} is a tensor that wants gradients, but a field passes none. Write a SymPy "
            f"symbol there and bind it with values=, or use the tensor's detach()."
        )
    if isinstance(value, Tensor | np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, numbers.Real) and not isinstance(value, sp.Basic):
        if not math.isfinite(value):
            raise ValueError(f"{name} is {'NaN' if value != value else value}; it must be finite.")
        value = _number(float(value))
    if isinstance(value, sp.Poly):
        value = value.as_expr()
    if isinstance(value, sp.Expr) and not value.is_Matrix:
        unevaluated = value.has(sp.Derivative, sp.Sum, sp.Product, sp.Integral, sp.Subs)
        return Expression(value.doit() if unevaluated else value, box, name)
    if callable(value):
        return BlackBox(value, box, name)
    raise TypeError(
        f"{name} must be a real number, a SymPy expression in box.x, a callable or a Function, "
        f"not {type(value).__name__} {value!r:.60}."
    )


def separated_source(source: Field, request: Request) -> Separated:
    """A source in separated form. One that only samples to zero is not taken for zero."""
    result = source.separated(request)
    if result.is_zero and isinstance(source, BlackBox):
        raise AccuracyError(
            f"{source.name} was zero at every sample, so it may hide a narrow peak. Write it as "
            f"a SymPy expression, or pass the number 0 if it is zero."
        )
    return result
