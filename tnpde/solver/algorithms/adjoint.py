"""Derivatives of a solution with respect to the numbers that ``values`` binds."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import sympy as sp
from torch import Tensor

from tnpde.core.fields.field import Field
from tnpde.core.functions.autograd import Dependence, Functional
from tnpde.core.functions.function import Function
from tnpde.core.functions.separated import Separated, add
from tnpde.core.limits import AccuracyError
from tnpde.core.linalg import amen
from tnpde.core.linalg.kronecker import Pencil
from tnpde.core.tensors.mpo import applied, transposed
from tnpde.core.tensors.norms import log_norm
from tnpde.core.tensors.plans import shared
from tnpde.core.tensors.rounding import rounded, rounded_sum
from tnpde.core.tensors.train import Train, dot
from tnpde.solver.algorithms.linearised import composed
from tnpde.solver.discretisation.tensor.hierarchy import Spaces
from tnpde.solver.discretisation.tensor.linear import MAX_RANK
from tnpde.solver.discretisation.tensor.settings import Settings
from tnpde.solver.discretisation.tensor.sweeps import equations, first_guess
from tnpde.solver.discretisation.tensor.system import Layout, Load, System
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


class Change(NamedTuple):
    """For one symbol, ``r`` on the free functions, and the derivative of the Dirichlet data."""

    right: Train | None
    lift: Train | None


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
        spaces: Callable[[], Spaces],
        tol: float,
        settings: Callable[[], Settings],
    ) -> None:
        self.pde, self.source, self.bindings, self.tensors = pde, source, bindings, bindings.tensors
        self.u, self._spaces, self.tol, self._settings = u, spaces, max(tol / 10, 1e-13), settings
        self._tangents: dict[int, Function] = {}

    def _rates(self, symbol: sp.Symbol, form: WeakForm) -> tuple[WeakForm, Separated]:
        """The derivatives of the form and of the source."""
        numbers, request = self.bindings.numbers, self._settings().request(self.tol / 10)
        rates = self.pde.mapped(lambda field: field.rate(symbol).bound(form.box, numbers))
        sign = form.pde.sign / self.pde.sign  # binding may have turned the operator round
        rates = rates.altered(
            steady=False, parts=[p._replace(scale=sign * p.scale) for p in rates.parts]
        )
        source = self.source.rate(symbol).bound(form.box, numbers).separated(request)
        if self.pde.nonlinearity:
            rate = self.pde.nonlinearity.rate(symbol).bound(form.box, numbers).expr
            term = composed(rate, self.u.compact.to("cpu"), form.box, request)
            source = add([source, term.scaled(-1)])
        return WeakForm(rates, request, elliptic=False), source.scaled(form.pde.sign)

    def _derived(self, system: System, u: Train, form: WeakForm, source: Separated) -> Change:
        own = System(Layout(form, system.groups), system.bases)
        volume, lift = own.load(source)
        products = [applied(own.operator, u)] if form.terms else []
        products += [] if lift is None else [applied(system.operator, lift)]
        parts = [*volume, *(system.free_part(p).scaled(-1) for p in products)]
        parts = [part for part in map(rounded, parts) if part.log_weights.isfinite().all()]
        return Change(rounded_sum(parts) if parts else None, lift)

    @cached_property
    def _equations(self) -> tuple[System, list[Change]]:
        """On meshes that serve the derivatives too. Those may have features that the solution
        lacks, as where a term vanishes at the present numbers. One mixture stands for them all."""
        (hierarchy, spaces), rng = self._spaces(), np.random.default_rng(0)
        rates = [self._rates(symbol, hierarchy.form) for symbol in self.bindings.symbols]
        data = [own for form, source in rates for own in (*form.data, source) if not own.is_zero]
        aim, missed = max(30 * self.tol, 1e-10), math.inf
        spaces = hierarchy.resolving(spaces, data, max([aim, *(own.error for own in data)]))
        while True:
            system = hierarchy.levels(spaces).fine
            u = rounded(system.projected(self.u.separated), self.tol / 100)
            changes = [self._derived(system, u, *own) for own in rates]
            rights = [own.right for own in changes if own.right is not None]
            if not rights:
                return system, changes
            mixture = [own.scaled(rng.uniform(0.5, 1), -log_norm(own)) for own in rights]
            guide = system.function(self._solved(system, rounded_sum(mixture), aim / 3))
            before, missed = missed, hierarchy.missed(spaces, guide)
            if missed <= aim or missed > 0.8 * before:
                return system, changes
            spaces = hierarchy.refined(spaces, guide, aim / 3)

    def _solved(self, system: System, right: Train, tol: float, adjoint: bool = False) -> Train:
        load, settings = Load([right], None), self._settings()
        own = equations(system, load)
        if adjoint and not system.form.symmetric:
            pencils = shared(lambda pencil: Pencil(pencil.stiffness.T, pencil.mass), own.pencils)
            own = replace(own, operator=shared(transposed, own.operator), pencils=pencils)
        limits = [settings.max_rank or MAX_RANK] * (len(system.bases) - 1)
        train, error, obstacle = amen.solve(
            own, first_guess(system, load), tol, limits, settings.deadline
        )
        if obstacle and error > max(10 * tol, 1e-10):
            raise AccuracyError.missed(error, 10 * tol, f"in the solve for a gradient, {obstacle}")
        return train

    def tangent(self, index: int) -> Function:
        if index not in self._tangents:
            system, changes = self._equations
            right, lift = changes[index]
            parts = [] if right is None else [system.padded(self._solved(system, right, self.tol))]
            parts += [] if lift is None else [lift]
            self._tangents[index] = system.function(Train.stack(parts)) if parts else 0 * self.u
        return self._tangents[index]

    def pull(self, functional: Functional) -> list[float]:
        system, changes = self._equations
        many = len(system.bases) > 2 and functional.points > len(changes)
        if functional.representer is None or many:
            return super().pull(functional)
        partitions = [own.partitions[0] for own in system.bases]
        whole = system.projected(functional.representer(partitions))
        adjoint = rounded(system.free_part(whole))
        if adjoint.log_weights.isfinite().all():
            adjoint = self._solved(system, adjoint, self.tol, adjoint=True)
        return [
            sum(dot(a, b) for a, b in zip((adjoint, whole), own, strict=True) if b is not None)
            for own in changes
        ]
