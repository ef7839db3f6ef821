"""The exchangeable parts of a step: its projection, its length and its retraction."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from tnpde.solver.learning.natural.framework import Loss, Model, Tangent
from tnpde.solver.learning.natural.samples import Sample

Retraction = Callable[[Tangent, Tensor], Model]


class Projection:
    """The quasi-projection ``Σ_k (g, b_k)_n b_k``, which is unbiased. A subclass changes it."""

    def sample(self, draw: Callable[[int], Sample], count: int) -> Sample:
        return draw(count)

    def __call__(self, tangent: Tangent, sample: Sample, moments: Tensor) -> Tensor:
        """The direction, from the ``moments`` ``(g, b_k)_n``."""
        return moments

    def gain(self, tangent: Tangent) -> float:
        """By how much it may lengthen a direction."""
        return 1.0


class Euclidean(Projection):
    """That of SGD: the parameters' own derivatives take the place of the orthonormal basis."""

    def __call__(self, tangent: Tangent, sample: Sample, moments: Tensor) -> Tensor:
        return tangent.gramian(moments)

    def gain(self, tangent: Tangent) -> float:
        return tangent.eigenvalues[1]


@dataclass(frozen=True)
class LeastSquares(Projection):
    """The weighted least-squares projection.

    A sample whose RIP constant exceeds ``rip`` is drawn again, up to ten times. After that it is
    doubled, up to six times, and if that fails too the quasi-projection is taken. None accepts
    any sample.
    """

    rip: float | None = 0.5

    def _stable(self, sample: Sample) -> bool:
        return self.rip is None or sample.rip <= self.rip

    def sample(self, draw: Callable[[int], Sample], count: int) -> Sample:
        sample, tries = draw(count), 0
        while not self._stable(sample) and tries < 16:
            # In a large space the constant hardly varies between draws.
            tries = max(tries, 10 * (sample.design.size > 100)) + 1
            sample = draw(count << max(0, tries - 10))
        return sample

    def __call__(self, tangent: Tangent, sample: Sample, moments: Tensor) -> Tensor:
        return sample.solve(moments) if self._stable(sample) else moments


class Line:
    """The search direction of step ``number``, counted from one, and the sampled loss along it."""

    def __init__(
        self,
        number: int,
        tangent: Tangent,
        sample: Sample,
        loss: Loss,
        projection: Projection,
        retraction: Retraction,
    ) -> None:
        self.number = number
        self.tangent = tangent
        self.sample = sample
        self._retraction = retraction
        self._local = loss.at(tangent.model, sample.points)
        self._values = tangent.model.values(sample.points)
        self._gradient = sample.weights[:, None] * self._local.gradient(self._values)
        self.loss = float(sample.weights @ self._local.integrand(self._values))
        self.moments = sample.design.adjoint(self._gradient)
        self.direction = projection(tangent, sample, self.moments)
        self._gain = projection.gain(tangent) * loss.smoothness
        self._last: tuple[float, Model] | None = None

    @property
    def safe(self) -> float:
        """``n / (n + D - 1)``, which is best for an unbiased direction from optimal samples."""
        count = len(self.sample)
        return count / (count + self.tangent.dimension - 1) / self._gain

    @cached_property
    def slope(self) -> float:
        return float(self.moments @ self.direction)

    @cached_property
    def best(self) -> float:
        """The step that minimises the sampled loss in the tangent space."""
        change = self.sample.design(self.direction)
        curvature = float(self.sample.weights @ self._local.curvature(change))
        return self.slope / curvature if curvature > 0 else 0.0

    def descent(self, step: float) -> float:
        """By how much a step lowers that loss."""
        return step * self.slope * (1 - step / self.best / 2)

    def model(self, step: float) -> Model:
        if self._last is None or self._last[0] != step:
            self._last = step, self._retraction(self.tangent, -step * self.direction)
        return self._last[1]

    def retraction_error(self, step: float) -> float:
        """How much of the descent the retraction gives back."""
        change = self.model(step).values(self.sample.points) - self._values
        rise = (self._gradient * change).sum() + self.sample.weights @ self._local.curvature(
            change
        ) / 2
        return float(rise) + self.descent(step)


StepRule = Callable[[Line], float]


@dataclass(frozen=True)
class Constant:
    """Steps of one ``size``: by default ``n / (n + D - 1)``, over the projection's gain."""

    size: float | None = None

    def __call__(self, line: Line) -> float:
        return self.size or line.safe


@dataclass(frozen=True)
class Decreasing:
    """That ``size`` times ``t^-power``."""

    size: float | None = None
    power: float = 0.9

    def __call__(self, line: Line) -> float:
        return (self.size or line.safe) * line.number**-self.power


@dataclass(frozen=True)
class Mixed:
    """Constant for the first ``switch`` steps, which forgets the start, and then decreasing."""

    switch: int = 50
    size: float | None = None
    power: float = 0.9

    def __call__(self, line: Line) -> float:
        return (self.size or line.safe) * max(1, line.number - self.switch + 1) ** -self.power


@dataclass(frozen=True)
class Adaptive:
    """The largest step, by halving, whose retraction error stays below half its descent."""

    def __call__(self, line: Line) -> float:
        for halvings in range(20 * (line.best > 0)):
            step = line.best / 2**halvings
            if line.retraction_error(step) <= line.descent(step) / 2:
                return step
        return 0.0
