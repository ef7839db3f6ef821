"""What natural gradient descent asks of a model class and of a loss.

A function ``v`` is seen through ``L_x v``, its ``m`` values at a point: in L2 just ``v(x)``. Points
are in the unit box, and directions are coordinates in an orthonormal basis ``b_k`` of the tangent
space.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tnpde.core.spaces.box import Box


class Model(ABC):
    """One member of a model class. It never changes; a step makes a new one.

    A subclass gives ``box``, ``like`` (a tensor with its dtype and device), ``values`` and
    ``tangent``.

    Examples
    --------
    >>> model = tn.natural.Linear(tn.Box([(0, 1)]), degree=2)
    >>> isinstance(model, tn.natural.Model), model([[0.5]]).item()
    (True, 0.0)
    """

    box: Box
    like: Tensor

    @abstractmethod
    def values(self, unit: Tensor) -> Tensor:
        """The values ``L_x v``, as ``(N, m)``, at points of the unit box."""

    @abstractmethod
    def tangent(self) -> Tangent:
        """The tangent space of the class at this member."""

    def adapted(self, share: float) -> Model:
        """The same function, told what share of the best linear step its retraction allowed."""
        return self

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        """Points from the plain measure."""
        return torch.from_numpy(self.box.draw(count, rng)).to(self.like)

    def __call__(self, points: Any) -> Tensor:
        """Values ``(n,)`` at points ``(n, d)`` of the domain."""
        return self.values(self.box.to_unit(points, self.like))[:, 0]

    def christoffel(self, points: Any) -> Tensor:
        """The tangent space's inverse Christoffel function ``K(x) = Σ ‖L_x b_k‖²``.

        Parameters
        ----------
        points : array_like, shape (n, d)

        Returns
        -------
        Tensor, shape (n,)
        """
        return self.tangent().design(self.box.to_unit(points, self.like)).christoffel()


class Tangent(ABC):
    """The linearisation of a model class at a ``model``.

    Attributes
    ----------
    dimension : int
        ``D``, the mean of ``K``.
    eigenvalues : (float, float)
        The least positive and the greatest of the Gramian of the parameters' derivatives.

    Examples
    --------
    >>> model = tn.natural.Linear(tn.Box([(0, 1)]), degree=2)
    >>> model.tangent().dimension
    3
    """

    model: Model
    dimension: int
    eigenvalues: tuple[float, float]

    @abstractmethod
    def design(self, unit: Tensor) -> Design:
        """The orthonormal basis at points of the unit box."""

    @abstractmethod
    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        """Points from the density ``K / D``."""

    @abstractmethod
    def gramian(self, direction: Tensor) -> Tensor:
        """The Gramian of the parameters' derivatives, applied in the orthonormal basis."""

    @abstractmethod
    def moved(self, direction: Tensor) -> Model:
        """The retraction: a member of the class near the model plus the direction."""


class Design(ABC):
    """The basis ``L_x b_k`` at some points, as a linear map.

    Examples
    --------
    >>> model = tn.natural.Linear(tn.Box([(0, 1)]), degree=2)
    >>> model.tangent().design(model.box.sample(5)).christoffel().shape
    torch.Size([5])
    """

    size: int

    @abstractmethod
    def __call__(self, direction: Tensor) -> Tensor:
        """``(size,) -> (N, m)``."""

    @abstractmethod
    def adjoint(self, values: Tensor) -> Tensor:
        """The transposed map, ``(N, m) -> (size,)``."""

    @abstractmethod
    def christoffel(self) -> Tensor:
        """The inverse Christoffel function ``K`` at the points."""

    def normal(self, weights: Tensor, direction: Tensor) -> Tensor:
        """The empirical Gramian times a direction."""
        return self.adjoint(weights[:, None] * self(direction))

    def dense(self, weights: Tensor) -> Tensor | None:
        """The empirical Gramian itself, where that is cheap."""
        return None


class Quadratic(ABC):
    """A quadratic loss at some points.

    Examples
    --------
    >>> model = tn.natural.Linear(tn.Box([(0, 1)]), degree=2)
    >>> points = model.box.sample(1)
    >>> local = tn.natural.Distance(2, model.box).at(model, points)
    >>> local.integrand(model.values(points)).item()
    2.0
    """

    @abstractmethod
    def gradient(self, values: Tensor) -> Tensor:
        """The derivative ``(N, m)`` of the integrand with respect to ``L_x v``."""

    @abstractmethod
    def integrand(self, values: Tensor) -> Tensor:
        """The loss ``(N,)`` at each point, for the values ``(N, m)``."""

    def curvature(self, change: Tensor) -> Tensor:
        """The second derivative ``(N,)`` along a change of the values."""
        return ((self.gradient(change) - self.gradient(0 * change)) * change).sum(1)


class Loss(ABC):
    """The base class of losses that are means of a quadratic integrand.

    Attributes
    ----------
    smoothness : float
        About the largest curvature along a unit direction.

    Examples
    --------
    >>> isinstance(tn.natural.Distance(1, tn.Box([(0, 1)])), tn.natural.Loss)
    True
    """

    smoothness = 1.0

    @abstractmethod
    def at(self, model: Model, unit: Tensor) -> Quadratic:
        """The integrand at points of the unit box."""
