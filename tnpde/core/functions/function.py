"""``Function``: what the solvers return."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import sympy as sp
import torch
from torch import Tensor

from tnpde.core.functions.grouping import ungrouped
from tnpde.core.functions.separated import Separated, add, multiply
from tnpde.core.spaces.box import Box, Groups
from tnpde.core.spaces.features import Features, legendre_on
from tnpde.core.tensors import export
from tnpde.core.tensors.plans import shared
from tnpde.core.tensors.rounding import LOSSLESS, rounded
from tnpde.core.tensors.sweeps import chunk_rows, evaluate
from tnpde.core.tensors.train import Train, log_sum


class Function:
    """A function on a box, as a train of coefficients over features. It never changes.

    Attributes
    ----------
    box : Box
    features : tuple of Features
        One for each site of the train, on the unit box.
    groups : tuple of tuple of int
        The axes of each site.
    error_estimate : float
        The estimated relative L2 error. Arithmetic propagates it, to first order.
    """

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to this class

    def __init__(
        self,
        box: Box,
        features: Sequence[Features],
        train: Train,
        groups: Groups | None = None,
        error_estimate: float = 0.0,
    ) -> None:
        self.box, self.features, self.train = box, tuple(features), train
        self.groups = groups or box.groups()
        self.error_estimate = float(error_estimate)
        self._integrated: frozenset[int] = frozenset()

    @classmethod
    def of(cls, box: Box, function: Separated) -> Function:
        whole = function.over(range(box.dim))
        return cls(box, shared(legendre_on, whole.partitions), whole.train, None, function.error)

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

    def _with(self, train: Train, error: float | None = None) -> Function:
        error = self.error_estimate if error is None else error
        result = Function(self.box, self.features, train, self.groups, error)
        result._integrated = self._integrated
        return result

    def with_estimate(self, error: float) -> Function:
        return self._with(self.train, error)

    @property
    def device(self) -> torch.device:
        return self.train.device

    def to(self, device: torch.device | str) -> Function:
        return self._with(self.train.to(device))

    def _unit(self, points: Any) -> Tensor:
        """Points may leave out the columns of the axes that were integrated out."""
        left = [axis for axis in range(self.box.dim) if axis not in self._integrated]
        if self._integrated and left and np.shape(points)[1:] == (len(left),):
            rest = Box([self.box.intervals[axis] for axis in left])
            part = rest.to_unit(points, self.train.log_weights)
            index = torch.tensor(left, device=part.device)
            return part.new_zeros(len(part), self.box.dim).index_copy(1, index, part)
        return self.box.to_unit(points, self.train.log_weights)

    def _at(self, unit: Tensor) -> Tensor:
        def basis(site: int, x: Tensor) -> Tensor:
            group = self.groups[site]
            columns = x[:, group[0], None] if len(group) == 1 else x[:, list(group)]
            return self.features[site].values(columns)

        return evaluate(self.train, unit, basis)

    def __call__(self, points: Any) -> Tensor:
        """Values ``(n,)`` at points ``(n, d)``, differentiable with respect to the points."""
        return self._at(self._unit(points))

    def grad(self, points: Any) -> Tensor:
        """Gradients ``(n, d)`` at points ``(n, d)``, differentiable in their turn."""
        unit = self._unit(points)
        graph = torch.is_grad_enabled() and unit.requires_grad
        parts = []
        with torch.enable_grad():
            for chunk in unit.split(max(16, chunk_rows(self.train) * 32 // max(32, self.box.dim))):
                chunk = chunk if graph else chunk.detach().requires_grad_()
                parts += torch.autograd.grad(self._at(chunk).sum(), chunk, create_graph=graph)
        gradient = torch.cat(parts) / unit.new_tensor(self.box.lengths)
        if np.shape(points)[1] == self.box.dim:
            return gradient
        return gradient[:, [a for a in range(self.box.dim) if a not in self._integrated]]

    def _log_measure(self, axes: Iterable[int]) -> float:
        return float(np.log(self.box.lengths[[a for a in axes if a not in self._integrated]]).sum())

    def integral(self) -> Tensor:
        """The integral over the box."""
        axes = range(self.box.dim)
        mean = self.separated.integrated(axes).train
        mantissa, log = log_sum(mean.cores[0].flatten(), mean.log_weights)
        return mantissa * (log + self._log_measure(axes)).exp() if mantissa else mantissa

    def log_norm(self) -> Tensor:
        """The logarithm of the L2 norm, which exists where the norm itself would overflow."""
        log = self.separated.log_norm + self._log_measure(range(self.box.dim)) / 2
        return self.train.log_weights.new_tensor(log)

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
            raise ValueError(f"x{min(axes & self._integrated)} is integrated out already.")
        mean = self.separated.integrated(sorted(axes))
        growth = 0.0 if mean.is_zero else min(700.0, self.separated.log_norm - mean.log_norm)
        mean = replace(mean, error=self.error_estimate * math.exp(growth))
        result = Function.of(self.box, mean.scaled(log=self._log_measure(axes)))
        result._integrated = self._integrated | axes
        return result

    def __float__(self) -> float:
        if len(self._integrated) < self.box.dim:
            raise TypeError("Only a Function with every axis integrated out is a number.")
        return float(self.integral())

    def _combined(self, other: Any, operation: Any) -> Function:
        if isinstance(other, Function):
            if other.box != self.box:
                raise ValueError(f"The functions live on {self.box} and {other.box}.")
            second, gone = other.separated.to(self.device), self._integrated & other._integrated
        elif (number := _scalar(other)) is not None:
            second, gone = Separated.constant(number).to(self.device), self._integrated
        else:
            return NotImplemented
        if operation is multiply:
            second = other.compact.to(self.device) if isinstance(other, Function) else second
        first = self.compact if operation is multiply else self.separated
        result = Function.of(self.box, operation([first, second]))
        result._integrated = gone
        return result

    def __add__(self, other: Any) -> Function:
        return self._combined(other, add)

    def __mul__(self, other: Any) -> Function:
        number = _scalar(other)
        return (
            self._combined(other, multiply)
            if number is None
            else self._with(self.train.scaled(number))
        )

    def __neg__(self) -> Function:
        return self * -1

    def __sub__(self, other: Any) -> Function:
        return self + -other

    def __rsub__(self, other: Any) -> Function:
        return -self + other

    def __truediv__(self, other: Any) -> Function:
        number = _scalar(other)
        return NotImplemented if number is None else self * (1 / number)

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

    def __repr__(self) -> str:
        terms = f"{self.train.terms} terms of " if self.train.terms > 1 else ""
        return (
            f"Function({self.box}, {terms}rank {max(self.train.ranks)}, up to "
            f"{max(self.train.modes)} features a site, error estimate {self.error_estimate:.1e})"
        )


def _scalar(value: Any) -> float | None:
    """The value of a Python, NumPy, torch or SymPy scalar; None for anything else."""
    zero_dimensional = isinstance(value, Tensor | np.ndarray) and value.ndim == 0
    symbolic = isinstance(value, sp.Expr) and value.is_number
    if not (isinstance(value, numbers.Real) or zero_dimensional or symbolic):
        return None
    if not math.isfinite(value):
        raise ValueError(f"A Function cannot be combined with {value}.")
    return float(value)
