"""Kinds of features other than the default, and how each is sized to a solution."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from tnpde.core.adapt import Convergence
from tnpde.core.context import Deadline
from tnpde.core.limits import MAX_FEATURES
from tnpde.core.spaces.features import Features
from tnpde.core.spaces.networks import Perceptron, initial, standard_span
from tnpde.solver.discretisation.fitted import hidden
from tnpde.solver.discretisation.fitted.targets import Target


@dataclass(frozen=True)
class Neural:
    """Features from a network with one hidden layer of tanh units.

    Parameters
    ----------
    width : int, optional
        The number of units. By default each core gets as many as the tolerance needs.
    trained : bool
        Whether the hidden layer is trained, or stays as it was drawn.

    Examples
    --------
    >>> method = tn.Galerkin(features=tn.Neural())
    >>> u = tn.solve(tn.PDE(tn.Box([(0, 1)])), 1, tol=1e-4, method=method)
    >>> round(u([[0.5]]).item(), 3)
    0.125
    """

    width: int | None = None
    trained: bool = True

    def __post_init__(self) -> None:
        if self.width is not None and not (
            isinstance(self.width, int) and 0 < self.width < MAX_FEATURES
        ):
            raise ValueError(
                f"width must be an integer from 1 to {MAX_FEATURES - 1}, not {self.width!r}."
            )


Family = Neural | Callable[[int], Features]  # the latter gives a user's features of some size


@dataclass(frozen=True)
class FittedSpace:
    """The ``Space`` of one site's features of a family. Its indicator is a ``Target``."""

    family: Family
    rng: np.random.Generator
    deadline: Deadline
    features: Features | None = None

    @property
    def size(self) -> int:
        return 0 if self.features is None else self.features.size

    def refined(self, indicator: Target, tol: float) -> Self:
        """The space whose features have a misfit of ``tol``, or as near as can be had."""
        if isinstance(self.family, Neural):
            return replace(self, features=self._network(self.family, indicator, tol))
        return replace(self, features=self._sized(self.family, indicator, tol))

    def _network(self, family: Neural, target: Target, tol: float) -> Features:
        start = self.features if isinstance(self.features, Perceptron) else None
        span = start.span if start else standard_span(target.dim)

        def drawn(width: int) -> Perceptron:
            layers = initial(target.dim, [width], "tanh", self.rng)
            return Perceptron(layers, "tanh", target.faces, span)

        if family.width is None:
            if family.trained:
                return self._grown(target, tol, span)
            return self._sized(drawn, target, tol)
        rivals = [network := start or drawn(family.width)]
        if not family.trained:
            return network
        if len(network.layers) == 1 and network.activation == "tanh":
            rivals.append(self._built_up(target, tol, span, network.size - 1))
        results = (hidden.trained(rival, target, tol, 60, self.deadline) for rival in rivals)
        return min(results, key=target.misfit)

    def _grown(self, target: Target, tol: float, span: Tensor) -> Perceptron:
        """A network with units added until training can remove the rest of the misfit."""
        network, most = hidden.empty(target, span), min(500, len(target.nodes) // 2)
        rng, deadline, convergence = self.rng, self.deadline, Convergence()
        for width in (4, 8, 14) if target.dim == 1 else ():  # a few trained units do much
            network = hidden.grown(network, target, tol, width, rng, deadline)
            network = hidden.trained(network, target, tol, 15, deadline)
        for slack in (10, 1, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5):
            network = hidden.grown(network, target, slack * tol, most, rng, deadline)
            network = hidden.trained(network, target, tol, min(8, 600 // network.size), deadline)
            misfit = target.misfit(network)
            convergence.record(misfit * network.size)  # it must fall faster than the width grows
            if misfit <= tol or convergence.stalled(1) or deadline.passed:
                break
        return network

    def _built_up(self, target: Target, tol: float, span: Tensor, width: int) -> Perceptron:
        """A network of the given width, trained as it grows."""
        network, deadline = hidden.empty(target, span), self.deadline
        for share in (0.25, 0.5, 0.75, 1.0):
            network = hidden.grown(network, target, 0.0, round(share * width), self.rng, deadline)
            network = hidden.trained(network, target, tol, 10, deadline)
        return hidden.filled(network, target, width, self.rng)

    def _sized(self, make: Callable[[int], Features], target: Target, tol: float) -> Features:
        """The best of the features at growing sizes."""
        results: list[tuple[float, Features]] = []
        size = 8
        while not results or (size < len(target.nodes) and not self.deadline.passed):
            features = make(size)
            if not isinstance(features, Features) or features.dim != target.dim:
                raise TypeError(
                    f"features must map a size to Features of {target.dim} axes, but gave "
                    f"{features!r}."
                )
            results.append((target.misfit(features), features))
            if results[-1][0] <= tol:
                break
            size += size // 3
        return min(results, key=lambda result: result[0])[1]
