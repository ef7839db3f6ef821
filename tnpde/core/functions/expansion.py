"""``Expansion``: the numbers behind a ``Function``, which are a train over features."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tnpde.core.functions import statistics
from tnpde.core.functions.grouping import ungrouped
from tnpde.core.functions.separated import Separated, multiply
from tnpde.core.spaces import legendre
from tnpde.core.spaces.box import Box, Groups
from tnpde.core.spaces.features import Combination, Features, Legendre, legendre_on
from tnpde.core.tensors.evaluation import Evaluator
from tnpde.core.tensors.modes import mode_vectors
from tnpde.core.tensors.plans import shared
from tnpde.core.tensors.rounding import LOSSLESS, rounded
from tnpde.core.tensors.train import Train, log_sum, on_mode

Operation = Callable[[Sequence[Separated]], Separated]  # add or multiply


@dataclass(frozen=True)
class Reading:
    """``exp(log_scale)`` times the mean over the axes ``averaged``, at ``points`` ``(N, d)`` of the
    unit box. Values, marginals and integrals are all of this form."""

    points: Tensor
    averaged: frozenset[int] = frozenset()
    log_scale: float = 0.0

    def __getitem__(self, rows: np.ndarray) -> Reading:
        return replace(self, points=self.points[torch.from_numpy(rows).to(self.points.device)])

    def __len__(self) -> int:
        return len(self.points)

    def equals(self, other: Reading) -> bool:
        alike = (self.averaged, self.log_scale) == (other.averaged, other.log_scale)
        return alike and torch.equal(self.points, other.points)


class Expansion:
    """A train of coefficients over features on a box, with its relative ``error``. It is constant
    along the axes that are ``integrated`` out, and it never changes."""

    dtype = torch.float64  # of its values; its coefficients are always float64
    volume = 1.0  # of its domain, in the unit box
    fills_box = True  # whether every point of the box lies in the domain

    def __init__(
        self,
        box: Box,
        features: Sequence[Features],
        train: Train,
        groups: Groups | None = None,
        error: float = 0.0,
        integrated: Iterable[int] = (),
    ) -> None:
        self.box, self.features, self.train = box, tuple(features), train
        self.groups, self.error = groups or box.groups(), error
        self.integrated = frozenset(integrated)

    @staticmethod
    def of(box: Box, function: Separated, integrated: Iterable[int] = ()) -> Expansion:
        whole = function.over(range(box.dim))
        features = shared(legendre_on, whole.partitions)
        return Expansion(box, features, whole.train, None, function.error, integrated)

    def changed(self, train: Train | None = None, error: float | None = None) -> Self:
        """A copy with other coefficients, or another error."""
        error = self.error if error is None else float(error)
        result = type(self)(
            self.box, self.features, train or self.train, self.groups, error, self.integrated
        )
        result.dtype = self.dtype
        return result

    @property
    def axes(self) -> list[int]:
        """The axes that are not integrated out."""
        return [axis for axis in range(self.box.dim) if axis not in self.integrated]

    def log_measure(self, axes: Iterable[int]) -> float:
        """The log of the factor from a mean over some axes to the integral."""
        return float(self.box.log_measures[[a for a in axes if a not in self.integrated]].sum())

    @cached_property
    def separated(self) -> Separated:
        """The function over orthonormal polynomials, one site for each axis."""
        return replace(ungrouped(self.features, self.groups, self.train), error=self.error)

    @property
    def slack(self) -> float:
        """A tolerance for rounding that is well within the error."""
        return min(max(LOSSLESS, self.error / 100), 1e-6)  # max passes over a NaN

    @cached_property
    def compact(self) -> Separated:
        return self.separated.rounded(self.slack)

    @cached_property
    def single(self) -> Train:
        """The coefficients as one train."""
        return self.train if self.train.terms == 1 else rounded(self.train, self.slack)

    def at_unit(self, unit: Tensor) -> Tensor:
        """Values at points of the unit box."""
        return self._evaluator(unit.to(self.train.device, self.dtype))

    @cached_property
    def _evaluator(self) -> Evaluator:
        train, features = self._folded() or (self.train, self.features)
        return Evaluator(train, [site.values for site in features], self.groups)

    def _folded(self) -> tuple[Train, Sequence[Features]] | None:
        """The train over the polynomials that its features combine, at the sites where that is the
        quicker to evaluate. None if it would hold on to a graph of autograd."""

        def folded(features: Features, core: Tensor) -> tuple[Tensor, Features]:
            if isinstance(features, Combination) and isinstance(features.inner, Legendre):
                (m, n), width = features.matrix.shape, core.numel() // core.shape[2]
                if width < 2 * n and m * width < (m + width) * n:
                    return on_mode(features.matrix.to(core), core), features.inner
            return core, features

        matrices = (f.matrix for f in self.features if isinstance(f, Combination))
        if any(t.requires_grad for t in (*self.train.cores, self.train.log_weights, *matrices)):
            return None
        cores, features = zip(*shared(folded, self.features, self.train.cores), strict=True)
        return Train(cores, self.train.log_weights), features

    def read(self, reading: Reading) -> Tensor:
        if len(reading.averaged) == self.box.dim:
            total = self.averaged(range(self.box.dim)).train
            mantissa, log = log_sum(total.cores[0].flatten(), total.log_weights)
            value = mantissa * (log + reading.log_scale).exp() if mantissa else mantissa
            return value.expand(len(reading))
        if not (reading.averaged or reading.log_scale):
            return self.at_unit(reading.points)
        mean = self.averaged(sorted(reading.averaged)).scaled(log=reading.log_scale)
        return self.like(mean, self.integrated | reading.averaged).at_unit(reading.points)

    def check_inside(self, unit: Tensor, slack: float) -> None:
        """Refuse a point of the box that lies outside the domain."""

    def averaged(self, axes: Sequence[int]) -> Separated:
        return self.separated.integrated(axes)

    def like(self, function: Separated, integrated: Iterable[int]) -> Expansion:
        """The expansion of a function that was computed from ``separated``."""
        return Expansion.of(self.box, function, integrated)

    def orthonormal(self) -> Expansion:
        """The same function over features in which nothing cancels."""
        return self.like(self.separated, self.integrated)

    def integral(self, axes: frozenset[int]) -> Expansion:
        mean = self.averaged(sorted(axes))
        growth = 0.0 if mean.is_zero else min(700.0, self.separated.log_norm - mean.log_norm)
        mean = replace(mean, error=self.error * float(np.exp(growth)))
        return self.like(mean.scaled(log=self.log_measure(axes)), self.integrated | axes)

    def derivative(self, axis: int, name: str = "The function") -> Expansion:
        """The derivative along an axis, element by element, with no estimate of its error. A jump
        that stands out from the error would give it a Dirac mass, and is refused."""
        function = self.separated
        if axis in function.axes and self._jump(axis) > self.least_jump:
            raise ValueError(f"{name} jumps along {self.box.x[axis]}, so it has no derivative.")
        slope = function.derivative(axis).scaled(1 / self.box.lengths[axis])
        return self.like(replace(slope, error=0.0), self.integrated)

    @property
    def least_jump(self) -> float:
        """The relative size of a jump that the error cannot explain."""
        return max(min(300 * self.error, 0.1), 1e-6) if self.error < 1 else np.inf

    def _jump(self, axis: int) -> float:
        """The largest jump along an axis, relative to the norm. Beside a singularity, elements are
        too narrow to ask."""
        function = self.separated
        part = function.partitions[site := function.axes.index(axis)]
        breaks, wide = np.array(part.breaks[1:-1]), part.widths > 1e-3
        breaks = breaks[(wide[1:] & wide[:-1]) | np.isin(breaks, part.corners)]
        if function.is_zero or not len(breaks):
            return 0.0
        below, above = (
            legendre.evaluate(part, torch.from_numpy(breaks + h)) for h in (-1e-14, 1e-14)
        )
        columns = mode_vectors(function.train)[site].cpu()
        return float(((above - below) @ columns).norm(dim=1).max() / columns.norm())

    def fluctuations(self) -> list[Separated]:
        """The Karhunen-Loève modes over the parameters, whose squares sum to the variance."""
        function, count = self.separated, len(self.box.random)
        if not self.box.space:  # a site for the modes to live on
            function = function.over(range(-1, count))
        return statistics.fluctuations(function, len(function.axes) - count, self.slack)

    def squares(self, parts: list[Separated], integrated: Iterable[int]) -> Expansion:
        """The sum of the squares of functions of space that were computed from ``separated``."""
        total = statistics.sum_of_squares(parts, self.slack)
        return self.like(total if self.box.space else replace(total, axes=(0,)), integrated)

    def held(self, unit: Tensor) -> Separated:
        """The function of the parameters at one point of space."""
        return self.compact.held(dict(enumerate(unit.tolist())))

    def on(self, box: Box) -> Expansion | None:
        """The same function on a box with the same space and more or fewer other axes, or None
        if it does not fit there."""
        if box == self.box:
            return self
        axes, space = self.box.axes, len(self.box.space)
        place = {axis: k for k, axis in enumerate(box.axes)}
        if space and (axes[:space] != box.axes[:space] or space != len(box.space)):
            return None
        if not all(axes[axis] in place for axis in self.axes):
            return None
        function = self.separated.integrated(sorted(self.integrated))
        moved = tuple(place.get(axes[axis], 0) for axis in function.axes)
        gone = set(range(box.dim)) - {place[axes[axis]] for axis in self.axes}
        return Expansion.of(box, replace(function, axes=moved), gone)

    def joined(self, other: Expansion, operation: Operation) -> Expansion:
        """The sum or the product with another function."""
        if not other.fills_box:
            return other.joined(self, operation)
        for first, second in ((self, other), (other, self)):
            if (moved := second.on(first.box)) is not None:
                parts = [
                    f.compact if operation is multiply else f.separated for f in (first, moved)
                ]
                return Expansion.of(
                    first.box, operation(parts), first.integrated & moved.integrated
                )
        raise ValueError(f"The functions live on {self.box} and {other.box}.")

    def probes(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Points that crowd where the function has detail. The first is near its peak, and half
        of the others differ from that in one coordinate, since many axes make all else small."""
        function = self.separated.to("cpu")
        nodes = [part.rule[0] for part in function.partitions]
        points = np.column_stack([rng.choice(x, count) for x in nodes])
        varied = rng.permutation(max(count, self.box.dim))[: count // 2] % self.box.dim
        kept = np.arange(self.box.dim) == varied[:, None]
        points[: count // 2] = np.where(kept, points[: count // 2], peak := function.peak())
        return np.r_[peak[None], points]

    def log_christoffel(self, unit: np.ndarray) -> np.ndarray:
        """The log of the most that a function of norm one in these features can be, squared, at
        each point."""
        columns = zip(self.separated.partitions, torch.from_numpy(unit).T, strict=True)
        return np.sum(
            [legendre.evaluate(p, x).square().sum(1).log().numpy() for p, x in columns], 0
        )

    def singular_directions(self, unit: np.ndarray, width: float) -> np.ndarray:
        """For each point, along how many axes it is within ``width`` of a face or a corner."""
        parts = self.separated.partitions[: len(self.box.space)]
        ends = (np.array([0.0, 1.0, *part.corners]) for part in parts)
        return sum(
            abs(x[:, None] - e).min(1) < width for x, e in zip(unit.T, ends, strict=False)
        ) + np.zeros(len(unit), int)

    def __str__(self) -> str:
        return repr(self.box)
