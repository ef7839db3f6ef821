"""Features: the functions of one group of axes from which a core takes its values."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from tnpde.core.spaces import legendre
from tnpde.core.spaces.partition import Partition
from tnpde.core.spaces.resolve import resolve

Derivative = tuple[int, ...]  # the axes to differentiate along: (), (0,), (0, 0), (0, 1), ...


class Features(ABC):
    """``size`` functions on the unit box of ``dim`` axes. A core is ``features(x) @ weights``.

    A subclass sets ``size`` and defines ``values``. The functions need not be independent or
    orthogonal, nor meet any boundary condition, but must be continuous.

    Attributes
    ----------
    size : int
    dim : int
        By default one.

    Examples
    --------
    >>> class Monomials(tn.Features):
    ...     def __init__(self, size):
    ...         self.size = size
    ...     def values(self, x):
    ...         return x ** torch.arange(self.size)
    >>> u = tn.solve(tn.PDE(tn.Box([(0, 1)])), 1, method=tn.Galerkin(features=Monomials))
    """

    size: int
    dim: int = 1

    @abstractmethod
    def values(self, x: Tensor) -> Tensor:
        """The functions at some points of the unit box.

        Parameters
        ----------
        x : Tensor, shape (N, dim)

        Returns
        -------
        Tensor, shape (N, size)
        """

    def jet(self, x: Tensor, derivatives: Sequence[Derivative]) -> Tensor:
        """Several derivatives of the functions. By default, those of their Legendre expansion.

        Parameters
        ----------
        x : Tensor, shape (N, dim)
        derivatives : list of tuple of int
            The axes to differentiate along: ``()``, ``(0,)``, ``(0, 0)`` and so on.

        Returns
        -------
        Tensor, shape (len(derivatives), N, size)
        """
        (partition,), coefficients = self.partitions, self.coefficients.to(x)
        orders = (legendre.evaluate(partition, x[:, 0], len(axes)) for axes in derivatives)
        return torch.stack([order @ coefficients for order in orders])

    @cached_property
    def partitions(self) -> tuple[Partition, ...]:
        """For each axis, a partition on which the functions are polynomials to rounding error."""
        lines = np.random.default_rng(0).random((1 if self.dim == 1 else 4, self.dim))

        def along(axis: int, t: np.ndarray) -> np.ndarray:
            points = np.tile(lines, (len(t), 1, 1))
            points[:, :, axis] = t[:, None]
            return self.on_host(points.reshape(-1, self.dim)).numpy().reshape(len(t), -1)

        probes = np.linspace(0, 1, 514)[1:-1] if self.dim == 1 else None
        samplers = (partial(along, axis) for axis in range(self.dim))
        return tuple(resolve(sampler, probes=probes).partition for sampler in samplers)

    def on_host(self, x: np.ndarray) -> Tensor:
        """``values`` in float64 on the CPU, without gradients."""
        with torch.no_grad():
            return self.values(torch.from_numpy(x))

    @cached_property
    def coefficients(self) -> Tensor:
        """Coefficients ``(m_1, ..., m_dim, size)`` in the Legendre bases of the partitions."""
        nodes = np.meshgrid(*(part.rule[0] for part in self.partitions), indexing="ij")
        block = self.on_host(np.stack(nodes, -1).reshape(-1, self.dim)).unflatten(0, nodes[0].shape)
        for axis, part in enumerate(self.partitions):
            block = torch.tensordot(legendre.analysis(part), block, ([1], [axis])).movedim(0, axis)
        return block

    @cached_property
    def orthonormal(self) -> tuple[Tensor, Tensor]:
        """The QR factors of ``coefficients``."""
        q, r = torch.linalg.qr(self.coefficients.flatten(0, -2))
        return q, r


class Legendre(Features):
    """Orthonormal piecewise polynomials, which may jump at the breaks."""

    def __init__(self, partition: Partition) -> None:
        self.size, self.partitions = partition.size, (partition,)

    def values(self, x: Tensor) -> Tensor:
        return legendre.evaluate(self.partitions[0], x[:, 0])

    def jet(self, x: Tensor, derivatives: Sequence[Derivative]) -> Tensor:
        (partition,) = self.partitions
        return torch.stack([legendre.evaluate(partition, x[:, 0], len(d)) for d in derivatives])

    @cached_property
    def coefficients(self) -> Tensor:
        return torch.from_numpy(np.eye(self.size))


@lru_cache(maxsize=4096)
def legendre_on(partition: Partition) -> Legendre:
    """One object for equal partitions, so that their sites share work."""
    return Legendre(partition)


class Fourier(Features):
    """The constant, and the cosines and sines of 1 to ``modes`` periods. Orthonormal."""

    def __init__(self, modes: int) -> None:
        self.modes, self.size = modes, 2 * modes + 1

    def values(self, x: Tensor) -> Tensor:
        return self.jet(x, [()])[0]

    def jet(self, x: Tensor, derivatives: Sequence[Derivative]) -> Tensor:
        index = np.arange(self.size)
        rates = x.new_tensor(2 * np.pi * ((index + 1) // 2))
        phases = x.new_tensor(np.where((index > 0) & (index % 2 == 0), -np.pi / 2, 0))
        norms = x.new_tensor(np.where(index > 0, 2**0.5, 1))
        orders = x.new_tensor([len(axes) for axes in derivatives])[:, None, None]
        return norms * rates**orders * torch.cos(x * rates + phases + orders * np.pi / 2)


class Combination(Features):
    """Linear combinations of other features: ``inner.values(x) @ matrix``."""

    inner: Features
    matrix: Tensor

    def __init__(self, inner: Features, matrix: Tensor) -> None:
        self.inner, self.matrix = inner, matrix
        if isinstance(inner, Combination):
            self.inner, self.matrix = inner.inner, inner.matrix.to(matrix) @ matrix
        self.size, self.dim, self.partitions = matrix.shape[1], inner.dim, inner.partitions

    def values(self, x: Tensor) -> Tensor:
        return self.inner.values(x) @ self.matrix.to(x)

    def jet(self, x: Tensor, derivatives: Sequence[Derivative]) -> Tensor:
        return self.inner.jet(x, derivatives) @ self.matrix.to(x)

    @cached_property
    def coefficients(self) -> Tensor:
        if isinstance(self.inner, Legendre):
            return self.matrix
        return self.inner.coefficients.to(self.matrix) @ self.matrix
