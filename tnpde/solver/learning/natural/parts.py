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
    """The quasi-projection ``Σ_k (g, b_k)_n b_k``, which is unbiased, and the base of others.

    Examples
    --------
    >>> model = tn.natural.Linear(tn.Box([(0, 1)]), degree=2)
    >>> scheme = tn.natural.Scheme(projection=tn.natural.Projection())
    >>> len(tn.natural.Descent(model, tn.natural.Distance(1, model.box), scheme).run(2))
    2
    """

    def sample(self, draw: Callable[[int], Sample], count: int) -> Sample:
        """The sample of a step, given a function that draws any number of points."""
        return draw(count)

    def __call__(self, tangent: Tangent, sample: Sample, moments: Tensor) -> Tensor:
        """The direction, from the ``moments`` ``(g, b_k)_n``."""
        return moments

    def gain(self, tangent: Tangent) -> float:
        """The factor by which the projection may lengthen a direction."""
        return 1.0


class Euclidean(Projection):
    """The projection of SGD: the parameters' derivatives replace the orthonormal basis.

    Examples
    --------
    >>> scheme = tn.natural.Scheme(projection=tn.natural.Euclidean(), step="decreasing")
    """

    def __call__(self, tangent: Tangent, sample: Sample, moments: Tensor) -> Tensor:
        return tangent.gramian(moments)

    def gain(self, tangent: Tangent) -> float:
        return tangent.eigenvalues[1]


@dataclass(frozen=True)
class LeastSquares(Projection):
    """The weighted least-squares projection.

    Parameters
    ----------
    rip : float or None
        A sample whose RIP constant exceeds this is drawn again, up to ten times. After that it is
        doubled, up to six times, and if that fails too the quasi-projection is taken. None accepts
        any sample.

    Examples
    --------
    >>> tn.natural.Scheme(projection=tn.natural.LeastSquares(0.3)).projection.rip
    0.3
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
    """The search direction of a step and the sampled loss along it, as a step rule sees them.

    Parameters
    ----------
    number : int
        The step's number, counted from one.
    tangent : Tangent
    sample : Sample
    loss : Loss
    projection : Projection
    retraction : callable

    Examples
    --------
    >>> scheme = tn.natural.Scheme(step=lambda line: line.best / 2)
    """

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
        """The step ``n / (n + D - 1)``, best for an unbiased direction from optimal samples."""
        count = len(self.sample)
        return count / (count + self.tangent.dimension - 1) / self._gain

    @cached_property
    def slope(self) -> float:
        """The rate at which the sampled loss falls along the direction."""
        return float(self.moments @ self.direction)

    @cached_property
    def best(self) -> float:
        """The step that minimises the sampled loss in the tangent space."""
        change = self.sample.design(self.direction)
        curvature = float(self.sample.weights @ self._local.curvature(change))
        return self.slope / curvature if curvature > 0 else 0.0

    def descent(self, step: float) -> float:
        """The amount by which a step lowers the sampled loss in the tangent space."""
        return step * self.slope * (1 - step / self.best / 2)

    def model(self, step: float) -> Model:
        """The model after a step of that length, retracted to its class."""
        if self._last is None or self._last[0] != step:
            self._last = step, self._retraction(self.tangent, -step * self.direction)
        return self._last[1]

    def retraction_error(self, step: float) -> float:
        """The part of that descent which the retraction gives back."""
        change = self.model(step).values(self.sample.points) - self._values
        rise = (self._gradient * change).sum() + self.sample.weights @ self._local.curvature(
            change
        ) / 2
        return float(rise) + self.descent(step)


StepRule = Callable[[Line], float]


@dataclass(frozen=True)
class Constant:
    """The step rule of one size.

    Parameters
    ----------
    size : float, optional
        By default ``n / (n + D - 1)``, over the projection's gain.

    Examples
    --------
    >>> tn.natural.Scheme(step=tn.natural.Constant(0.1)).step
    Constant(size=0.1)
    """

    size: float | None = None

    def __call__(self, line: Line) -> float:
        return self.size or line.safe


@dataclass(frozen=True)
class Decreasing:
    """The step rule ``size · t^-power``.

    Parameters
    ----------
    size : float, optional
        By default ``n / (n + D - 1)``, over the projection's gain.
    power : float

    Examples
    --------
    >>> tn.natural.Scheme(step=tn.natural.Decreasing(power=0.6)).step.power
    0.6
    """

    size: float | None = None
    power: float = 0.9

    def __call__(self, line: Line) -> float:
        return (self.size or line.safe) * line.number**-self.power


@dataclass(frozen=True)
class Mixed:
    """The step rule that is constant at first, which forgets the start, and then decreasing.

    Parameters
    ----------
    switch : int
        The number of constant steps.
    size, power
        As for ``Decreasing``.

    Examples
    --------
    >>> tn.natural.Scheme(step=tn.natural.Mixed(20)).step.switch
    20
    """

    switch: int = 50
    size: float | None = None
    power: float = 0.9

    def __call__(self, line: Line) -> float:
        return (self.size or line.safe) * max(1, line.number - self.switch + 1) ** -self.power


@dataclass(frozen=True)
class Adaptive:
    """The largest step, by halving, whose retraction error stays below half its descent.

    Examples
    --------
    >>> tn.natural.Scheme(step=tn.natural.Adaptive()).step
    Adaptive()
    """

    def __call__(self, line: Line) -> float:
        for halvings in range(20 * (line.best > 0)):
            step = line.best / 2**halvings
            if line.retraction_error(step) <= line.descent(step) / 2:
                return step
        return 0.0
