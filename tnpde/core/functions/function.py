"""``Function``: what the solvers return."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tnpde.core.functions import arithmetic, statistics
from tnpde.core.functions.autograd import Link, chained, tracked
from tnpde.core.functions.functionals import Density, Functional, PointLoads
from tnpde.core.functions.grouping import ungrouped
from tnpde.core.functions.separated import Separated, add, multiply
from tnpde.core.spaces.box import Box, Groups
from tnpde.core.spaces.features import Features, legendre_on
from tnpde.core.tensors import export
from tnpde.core.tensors.evaluation import chunk_rows, evaluate
from tnpde.core.tensors.plans import shared
from tnpde.core.tensors.rounding import LOSSLESS, rounded
from tnpde.core.tensors.train import Train, log_sum


class Function:
    """A function on a box, as a train of coefficients over features. It never changes.

    Attributes
    ----------
    box : Box
        Its axes: those of space, and then any parameters.
    features : tuple of Features
        One for each site of the train, on the unit box.
    groups : tuple of tuple of int
        The axes of each site.
    error_estimate : float
        The estimated relative L2 error. Arithmetic propagates it, to first order.
    history : History or None
        The steps that made it, if it was trained.
    evaluations : int
        At how many points ``fit`` evaluated its target.
    """

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to this class
    on_mesh = False
    dtype = torch.float64  # of its values; its coefficients are always float64
    history: Any = None
    evaluations = 0
    links: tuple[Link, ...] = ()

    def __init__(
        self,
        box: Box,
        features: Sequence[Features],
        train: Train,
        groups: Groups | None = None,
        error_estimate: float = 0.0,
        integrated: Iterable[int] = (),
    ) -> None:
        self.box, self.features, self.train = box, tuple(features), train
        self.groups = groups or box.groups()
        self.error_estimate = float(error_estimate)
        self._integrated = frozenset(integrated)

    @staticmethod
    def of(box: Box, function: Separated, integrated: Iterable[int] = ()) -> Function:
        whole = function.over(range(box.dim))
        features = shared(legendre_on, whole.partitions)
        return Function(box, features, whole.train, None, function.error, integrated)

    @property
    def axes(self) -> list[int]:
        """Those that are not integrated out."""
        return [axis for axis in range(self.box.dim) if axis not in self._integrated]

    def on(self, box: Box) -> Function | None:
        """The same function on a box with the same space and more or fewer other axes, or None
        if it does not fit there."""
        if box == self.box:
            return self
        own, place = self.box.axes, {axis: k for k, axis in enumerate(box.axes)}
        space = len(self.box.space)
        if space and (own[:space] != box.axes[:space] or space != len(box.space)):
            return None
        if self.on_mesh or not all(own[axis] in place for axis in self.axes):
            return None
        function = self.separated.integrated(sorted(self._integrated))
        axes = tuple(place.get(own[axis], 0) for axis in function.axes)
        gone = set(range(box.dim)) - {place[own[axis]] for axis in self.axes}
        return Function.of(box, replace(function, axes=axes), gone)

    @cached_property
    def separated(self) -> Separated:
        """This function over orthonormal polynomials, one site for each axis."""
        return replace(ungrouped(self.features, self.groups, self.train), error=self.error_estimate)

    @cached_property
    def compact(self) -> Separated:
        """The same, rounded to well within its error."""
        return self.separated.rounded(self._slack)

    @property
    def _slack(self) -> float:
        return min(max(LOSSLESS, self.error_estimate / 100), 1e-6)  # max passes over a NaN

    def _with(self, train: Train) -> Self:
        """A copy with other coefficients, and without what was computed from the old ones."""
        result = copy(self)
        result.train = train
        for name in ("separated", "compact", "_single"):
            vars(result).pop(name, None)
        return result

    def with_estimate(self, error: float) -> Self:
        result = self._with(self.train)
        result.error_estimate = float(error)
        return result

    def rescaled(self, factor: float, log: float = 0.0) -> Self:
        """Times ``factor · exp(log)``, as a constant to autograd."""
        return self._with(self.train.scaled(factor, log)).detach()

    def linked(self, links: Iterable[Link]) -> Self:
        result = copy(self)
        result.links = tuple(links)
        return result

    def with_companion(self, companion: Function | Callable[[], Function]) -> Self:
        """The function with another solution of its problem, perhaps built on demand, whose
        difference from it shows where it errs."""
        return self

    def detach(self) -> Self:
        """The same function, from which no gradient flows to the tensors of ``values``."""
        return self.linked(()) if self.links else self

    @property
    def device(self) -> torch.device:
        return self.train.device

    def to(self, target: torch.device | str | torch.dtype) -> Function:
        """On another device; or evaluated in float32 or float64, with its estimate to match."""
        if not isinstance(target, torch.dtype):
            return (
                self if torch.device(target) == self.device else self._with(self.train.to(target))
            )
        if target not in (torch.float32, torch.float64):
            raise ValueError(f"A Function is evaluated in float32 or float64, not {target}.")
        # Over orthonormal polynomials nothing cancels, as it may over other features.
        plain = self if self.on_mesh else self._like(self.separated, self._integrated)
        result = plain._with(plain.train.balanced()).linked(self.links)
        result.dtype = target
        rounding = torch.finfo(target).eps * (8 + 4 * self.box.dim) * (target != self.dtype)
        return result.with_estimate(self.error_estimate + rounding)

    def _unit(self, points: Any) -> Tensor:
        """Points may leave out the columns of the axes that were integrated out."""
        left = self.axes
        if self._integrated and left and np.shape(points)[1:] == (len(left),):
            rest = Box.of([self.box.axes[axis] for axis in left])
            part = rest.to_unit(points, self.train.log_weights)
            index = torch.tensor(left, device=part.device)
            return part.new_zeros(len(part), self.box.dim).index_copy(1, index, part)
        return self.box.to_unit(points, self.train.log_weights)

    def at_unit(self, unit: Tensor) -> Tensor:
        def basis(site: int, x: Tensor) -> Tensor:
            group = self.groups[site]
            columns = x[:, group[0], None] if len(group) == 1 else x[:, list(group)]
            return self.features[site].values(columns)

        return evaluate(self.train, unit.to(self.dtype), basis)

    def __call__(self, points: Any) -> Tensor:
        """Values ``(n,)`` at points ``(n, d)``, differentiable with respect to the points."""
        unit = self._unit(points)
        return tracked(self.at_unit(unit), self.links, partial(_values, unit))

    def grad(self, points: Any) -> Tensor:
        """Gradients ``(n, d)`` at points ``(n, d)``, differentiable in their turn."""
        unit = self._unit(points)
        graph = torch.is_grad_enabled() and unit.requires_grad
        parts = []
        with torch.enable_grad():
            for chunk in unit.split(max(16, chunk_rows(self.train) * 32 // max(32, self.box.dim))):
                chunk = chunk if graph else chunk.detach().requires_grad_()
                parts += torch.autograd.grad(self.at_unit(chunk).sum(), chunk, create_graph=graph)
        gradient = (torch.cat(parts) / unit.new_tensor(self.box.lengths)).to(self.dtype)
        gradient = tracked(gradient, self.links, partial(_slopes, self.box, unit))
        if np.shape(points)[1] == self.box.dim:
            return gradient
        return gradient[:, self.axes]

    def _log_measure(self, axes: Iterable[int]) -> float:
        return float(self.box.log_measures[[a for a in axes if a not in self._integrated]].sum())

    def averaged(self, axes: Sequence[int]) -> Separated:
        return self.separated.integrated(axes)

    def _like(self, function: Separated, integrated: Iterable[int]) -> Function:
        """A function that was computed from ``separated``."""
        return Function.of(self.box, function, integrated)

    def integral(self) -> Tensor:
        """The integral over the domain, with parameters weighted by their laws."""
        axes = range(self.box.dim)
        mean = self.averaged(axes).train
        mantissa, log = log_sum(mean.cores[0].flatten(), mean.log_weights)
        measure = self._log_measure(axes)
        value = mantissa * (log + measure).exp() if mantissa else mantissa
        return tracked(value, self.links, partial(_integral, None, measure))

    def log_norm(self) -> Tensor:
        """The logarithm of the L2 norm, which exists where the norm itself would overflow."""
        measure = self._log_measure(range(self.box.dim))
        log = self.separated.log_norm + measure / 2

        def reading(weight: Tensor) -> Functional:
            return _integral(self.rescaled(1.0, -2 * log), measure, weight)

        return tracked(self.train.log_weights.new_tensor(log), self.links, reading)

    def norm(self) -> Tensor:
        """The L2 norm. That of a difference is accurate to the rounding error of its terms."""
        return self.log_norm().exp()

    def integrate(self, symbols: Any) -> Function:
        """The integral over some axes, as a function of the others.

        It takes points with or without the columns of those axes. With no axis left, ``float``
        gives its value.
        """
        names = symbols if isinstance(symbols, Iterable) else [symbols]
        axes = {self.box.axis(name) for name in names}
        if axes & self._integrated:
            again = self.box.x[min(axes & self._integrated)]
            raise ValueError(f"{again} is integrated out already.")
        mean = self.averaged(sorted(axes))
        growth = 0.0 if mean.is_zero else min(700.0, self.separated.log_norm - mean.log_norm)
        mean = replace(mean, error=self.error_estimate * math.exp(growth))
        result = self._like(mean.scaled(log=self._log_measure(axes)), self._integrated | axes)
        return result.linked(chained(self.links, lambda f: f.integrate(axes)))

    def _random(self) -> list[int]:
        if not (axes := [axis for axis in self.box.random if axis not in self._integrated]):
            raise ValueError(
                f"{self} has no parameters to take moments over. Use integral() for space."
            )
        return axes

    def mean(self) -> Function:
        """The mean over the parameters, as a function of space."""
        return self.integrate(self._random())

    def variance(self) -> Function:
        """The variance over the parameters, as a function of space."""
        gone, count = self._integrated.union(self._random()), len(self.box.random)
        function = self.separated
        if not self.box.space:  # a site for the modes to live on
            function = function.over(range(-1, count))
        modes = statistics.fluctuations(function, len(function.axes) - count, self._slack)
        own = self.detach()
        return self._squares(modes, gone).linked(
            chained(self.links, lambda f: 2 * ((own - own.mean()) * f).mean())
        )

    def _squares(self, parts: list[Separated], integrated: Iterable[int]) -> Function:
        total = statistics.sum_of_squares(parts, self._slack)
        return self._like(total if self.box.space else replace(total, axes=(0,)), integrated)

    def sobol(self, points: Any = None) -> statistics.Sobol:
        """The ``first``-order and ``total`` Sobol indices, as tensors with one entry for each
        parameter. For a field they are shares of the variance integrated over space; given
        ``points`` ``(n, d)`` of space, they are those at each point, ``(n, p)``.

        A function without parameters has indices for its axes, taken as uniform.
        """
        if not self.box.random:
            return statistics.sobol(self.separated, 0)
        if points is None:
            sites = len(self.separated.axes)
            return statistics.sobol(self.separated, sites - len(self.box.random))
        space = Box.of(self.box.axes[: len(self.box.space)])
        each = [
            statistics.sobol(self._held(x), 0)
            for x in space.to_unit(points, self.train.log_weights)
        ]
        return statistics.Sobol(*map(torch.stack, zip(*each, strict=True)))

    def _held(self, unit: Tensor) -> Separated:
        """The function of the parameters at one point of space."""
        function = self.compact
        for axis, x in enumerate(unit.tolist()):
            function = function.fixed(axis, x)
        return function

    def __float__(self) -> float:
        if len(self._integrated) < self.box.dim:
            raise TypeError(
                "Only a Function with every axis integrated out is a number, or can enter a SymPy "
                "expression. Integrate it, or make the expression a Function with tn.fit."
            )
        return float(self.detach().integral())

    def _combined(self, other: Any, operation: Any) -> Function:
        if isinstance(other, Function):
            return arithmetic.with_function(self, other, operation)
        return arithmetic.with_number(self, other, operation)

    def joined(self, other: Function, operation: Any) -> Function:
        """The sum or the product with a function on the same box, as a constant to autograd."""
        parts = [f.compact if operation is multiply else f.separated for f in (self, other)]
        return Function.of(self.box, operation(parts), self._integrated & other._integrated)

    def __add__(self, other: Any) -> Function:
        return self._combined(other, add)

    def __mul__(self, other: Any) -> Function:
        return self._combined(other, multiply)

    def __neg__(self) -> Function:
        return self * -1

    def __sub__(self, other: Any) -> Function:
        return self + -other

    def __rsub__(self, other: Any) -> Function:
        return -self + other

    def __truediv__(self, other: Any) -> Function:
        if (number := arithmetic.scalar(other)) is None:
            return NotImplemented
        return self * (1 / (other.double() if isinstance(other, Tensor) else number))

    __radd__ = __add__
    __rmul__ = __mul__

    @cached_property
    def _single(self) -> Train:
        return self.train if self.train.terms == 1 else rounded(self.train, self._slack)

    @property
    def ranks(self) -> tuple[int, ...]:
        """The ranks of ``to_tensorly()``, with the outer ones."""
        return self._single.ranks

    def to_tensorly(self, format: str = "tt") -> Any:
        """The coefficients over ``features``, with the scale spread over the cores.

        ``"tt"`` gives a ``TTTensor``; a sum of products is first rounded to a hundredth of the
        error estimate. ``"cp"`` gives such a sum as it is, as a ``CPTensor``.
        """
        export.check_format(format)
        train = self.train if format == "cp" else self._single
        export.check_size((core.shape for core in train.cores), "Solve to a looser tol.")
        return export.to_cp(train) if format == "cp" else export.to_tt(train)

    def _where(self) -> str:
        return repr(self.box)

    def __repr__(self) -> str:
        terms = f"{self.train.terms} terms of " if self.train.terms > 1 else ""
        return (
            f"Function({self._where()}, {terms}rank {max(self.train.ranks)}, up to "
            f"{max(self.train.modes)} features a site, error estimate {self.error_estimate:.1e})"
        )


def _values(unit: Tensor, weights: Tensor) -> Functional:
    def apply(f: Function) -> float:
        return float((weights * f.to(unit.device).at_unit(unit.detach())).sum())

    return Functional(apply, PointLoads(unit.detach(), weights))


def _slopes(box: Box, unit: Tensor, weights: Tensor) -> Functional:
    lengths = unit.new_tensor(box.lengths)
    points = unit.new_tensor(box.low) + lengths * unit.detach()
    load = None if any(box.laws) else PointLoads(unit.detach(), weights / lengths)
    return Functional(lambda f: float((weights * f.grad(points)).sum()), load)


def _integral(density: Function | None, log_measure: float, weight: Tensor) -> Functional:
    def apply(f: Function) -> float:
        return float(weight * (f if density is None else density * f).integral())

    return Functional(apply, Density(density, float(weight), log_measure))
