"""Derivatives of a solution with respect to the numbers that ``values`` binds."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import sympy as sp
from torch import Tensor

from tnpde.core.functions.dependence import Dependence, Functional
from tnpde.core.functions.fields import Field
from tnpde.core.functions.function import Function
from tnpde.core.functions.separated import add
from tnpde.core.limits import AccuracyError
from tnpde.core.tensors.operators import applied, transposed
from tnpde.core.tensors.pencils import Pencil
from tnpde.core.tensors.plans import shared
from tnpde.core.tensors.rounding import rounded, rounded_sum
from tnpde.core.tensors.train import Train, dot
from tnpde.solver.extended.linearised import composed
from tnpde.solver.extended.settings import Settings
from tnpde.solver.galerkin import alternating
from tnpde.solver.galerkin.adaptive import MAX_RANK
from tnpde.solver.galerkin.general import equations, first_guess
from tnpde.solver.galerkin.system import Layout, Load, System
from tnpde.solver.problems.pde import PDE
from tnpde.solver.problems.weak_form import WeakForm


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


class Adjoint(Dependence):
    """The derivatives of the Galerkin solution ``u`` of a stationary problem on a box.

    Differentiating the equations gives ``A u' = r``, with ``r = g' - A' u``. A functional then has
    the derivative ``ℓᵀ A⁻¹ r``, and one solve with ``Aᵀ`` serves all the symbols. But the ranks of
    that solve grow with the number of points that ``ℓ`` reads. Past two axes and with more points
    than symbols, ``A⁻¹ r`` for each symbol is the cheaper way round.
    """

    def __init__(
        self,
        pde: PDE,
        source: Field,
        bindings: Bindings,
        u: Function,
        system: Callable[[], System],
        tol: float,
        settings: Callable[[], Settings],
    ) -> None:
        self.pde, self.source, self.bindings, self.tensors = pde, source, bindings, bindings.tensors
        self.u, self._system, self.tol, self._settings = u, system, max(tol / 10, 1e-13), settings
        self._load = cache(self._derived)
        self._tangents: dict[int, Function] = {}

    @cached_property
    def system(self) -> System:
        return self._system()

    @cached_property
    def _coefficients(self) -> Train:
        return rounded(self.system.projected(self.u.separated), self.tol / 100)

    def _derived(self, index: int) -> tuple[Train | None, Train | None]:
        """``r`` on the free functions, and the derivative of the Dirichlet data's lift."""
        system, numbers, symbol = self.system, self.bindings.numbers, self.bindings.symbols[index]
        box, request = system.form.box, self._settings().request(self.tol / 10)
        rates = self.pde.mapped(lambda field: field.rate(symbol).bound(box, numbers))
        sign = system.form.pde.sign / self.pde.sign  # binding may have turned the operator round
        rates = rates.altered(
            steady=False, parts=[p._replace(scale=sign * p.scale) for p in rates.parts]
        )
        source = self.source.rate(symbol).bound(box, numbers).separated(request)
        if self.pde.nonlinearity:
            rate = self.pde.nonlinearity.rate(symbol).bound(box, numbers).expr
            source = add(
                [source, composed(rate, self.u.compact.to("cpu"), box, request).scaled(-1)]
            )
        own = System(Layout(WeakForm(rates, request, elliptic=False), system.groups), system.bases)
        volume, lift = own.load(source.scaled(system.form.pde.sign))
        products = [applied(own.operator, self._coefficients)] if own.form.terms else []
        products += [] if lift is None else [applied(system.operator, lift)]
        parts = [
            rounded(train)
            for train in (*volume, *(system.free_part(p).scaled(-1) for p in products))
        ]
        parts = [part for part in parts if part.log_weights.isfinite().all()]
        return rounded_sum(parts) if parts else None, lift

    def _solved(self, right: Train, adjoint: bool) -> Train:
        system, load, settings = self.system, Load([right], None), self._settings()
        own = equations(system, load)
        if adjoint and not system.form.symmetric:
            pencils = shared(lambda pencil: Pencil(pencil.stiffness.T, pencil.mass), own.pencils)
            own = replace(own, operator=shared(transposed, own.operator), pencils=pencils)
        limits = [settings.max_rank or MAX_RANK] * (len(system.bases) - 1)
        train, error, obstacle = alternating.solve(
            own, first_guess(system, load), self.tol, limits, settings.deadline
        )
        if obstacle and error > max(10 * self.tol, 1e-10):
            raise AccuracyError.missed(
                error, 10 * self.tol, f"in the solve for a gradient, {obstacle}"
            )
        return train

    def tangent(self, index: int) -> Function:
        if index not in self._tangents:
            right, lift = self._load(index)
            parts = [] if right is None else [self.system.padded(self._solved(right, False))]
            parts += [] if lift is None else [lift]
            self._tangents[index] = (
                self.system.function(Train.stack(parts)) if parts else 0 * self.u
            )
        return self._tangents[index]

    def pull(self, functional: Functional) -> list[float]:
        system, count = self.system, len(self.tensors)
        if functional.representer is None or (len(system.bases) > 2 and functional.points > count):
            return super().pull(functional)
        whole = system.projected(
            functional.representer([own.partitions[0] for own in system.bases])
        )
        right = rounded(system.free_part(whole))
        adjoint = self._solved(right, True) if right.log_weights.isfinite().all() else right
        return [
            sum(
                dot(a, b)
                for a, b in zip((adjoint, whole), self._load(index), strict=True)
                if b is not None
            )
            for index in range(count)
        ]


class Differences:
    """Central differences of a whole computation, for what has no adjoint. ``compute`` takes the
    numbers and a tolerance; its results on the two sides are kept."""

    def __init__(
        self,
        bindings: Bindings,
        compute: Callable[[dict[sp.Symbol, float], float], Any],
        tol: float,
    ) -> None:
        self.bindings, self._compute, self._tol = bindings, compute, tol
        self.sides = cache(self._sides)

    def _sides(self, index: int) -> tuple[Any, Any, float]:
        """The results below and above, and the distance between their numbers."""
        numbers, symbol = self.bindings.numbers, self.bindings.symbols[index]
        # This step balances the quotient's own error with that of the results.
        step = (self._tol / 30) ** (1 / 3) * (abs(numbers[symbol]) or 1.0)
        below, above = (
            self._compute(numbers | {symbol: numbers[symbol] + own}, self._tol)
            for own in (-step, step)
        )
        return below, above, 2 * step

    def of(self, pick: Callable[[Any], Function]) -> Dependence:
        """That of a function which is picked from the result."""
        return _Quotients(self, pick)


class _Quotients(Dependence):
    def __init__(self, differences: Differences, pick: Callable[[Any], Function]) -> None:
        self.differences, self.pick, self.tensors = differences, pick, differences.bindings.tensors
        self._tangents: dict[int, Function] = {}

    def tangent(self, index: int) -> Function:
        if index not in self._tangents:
            below, above, width = self.differences.sides(index)
            self._tangents[index] = (self.pick(above) - self.pick(below)) / width
        return self._tangents[index]
