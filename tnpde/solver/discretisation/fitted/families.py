"""Kinds of features other than the default, and how each is sized to a solution."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from torch import Tensor

from tnpde.core.context import Deadline
from tnpde.core.limits import MAX_FEATURES
from tnpde.core.spaces.features import Features
from tnpde.core.spaces.networks import Perceptron, initial, standard_span
from tnpde.solver.discretisation.fitted import hidden
from tnpde.solver.discretisation.fitted.targets import Target


@runtime_checkable
class Family(Protocol):
    """Chooses features for one site."""

    def fitted(
        self, target: Target, start: Features | None, rng: np.random.Generator, deadline: Deadline
    ) -> Features:
        """Features whose ``target.misfit`` is ``target.tol``, or as near as can be had."""


@dataclass(frozen=True)
class Neural:
    """Features from a network with one hidden layer of tanh units.

    Parameters
    ----------
    width : int, optional
        The number of units. By default each core gets as many as the tolerance needs.
    trained : bool
        Whether the hidden layer is trained, or stays as it was drawn.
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

    def fitted(
        self, target: Target, start: Features | None, rng: np.random.Generator, deadline: Deadline
    ) -> Features:
        span = start.span if isinstance(start, Perceptron) else standard_span(target.dim)

        def drawn(width: int) -> Perceptron:
            return Perceptron(initial(target.dim, [width], "tanh", rng), "tanh", target.faces, span)

        if self.width is None and not self.trained:
            return Sized(drawn).fitted(target, start, rng, deadline)
        if self.width is None:
            return _sized_to_fit(target, span, rng, deadline)
        network = start if isinstance(start, Perceptron) else drawn(self.width)
        if not self.trained:
            return network
        rivals = [network]
        if len(network.layers) == 1 and network.activation == "tanh":
            rivals.append(_built_up(target, span, network.size - 1, rng, deadline))
        results = (hidden.trained(own, target, target.tol, 60, deadline) for own in rivals)
        return min(results, key=target.misfit)


def _sized_to_fit(
    target: Target, span: Tensor, rng: np.random.Generator, deadline: Deadline
) -> Perceptron:
    """Add units until training can close the rest of the gap."""
    network, most = hidden.empty(target, span), min(500, len(target.nodes) // 2)
    for width in (4, 8, 14) if target.dim == 1 else ():  # a few trained units do the work of many
        network = hidden.grown(network, target, target.tol, width, rng, deadline)
        network = hidden.trained(network, target, target.tol, 15, deadline)
    misfit = np.inf
    for slack in (10, 1, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5):
        network = hidden.grown(network, target, slack * target.tol, most, rng, deadline)
        network = hidden.trained(network, target, target.tol, min(8, 600 // network.size), deadline)
        before, misfit = misfit, target.misfit(network)
        if misfit <= target.tol or misfit > 0.6 * before or deadline.passed:
            break
    return network


def _built_up(
    target: Target, span: Tensor, width: int, rng: np.random.Generator, deadline: Deadline
) -> Perceptron:
    """A network of the given width, trained as it grows."""
    network = hidden.empty(target, span)
    for share in (0.25, 0.5, 0.75, 1.0):
        network = hidden.grown(network, target, 0.0, round(share * width), rng, deadline)
        network = hidden.trained(network, target, target.tol, 10, deadline)
    return hidden.filled(network, target, width, rng)


@dataclass(frozen=True)
class Sized:
    """A user's features: a callable from a size to ``Features``, tried at growing sizes."""

    make: Callable[[int], Features]

    def fitted(
        self, target: Target, start: Features | None, rng: np.random.Generator, deadline: Deadline
    ) -> Features:
        results: list[tuple[float, Features]] = []
        size = 8
        while not results or (size < len(target.nodes) and not deadline.passed):
            features = self.make(size)
            if not isinstance(features, Features) or features.dim != target.dim:
                raise TypeError(
                    f"features must map a size to Features of {target.dim} axes, but gave "
                    f"{features!r}."
                )
            results.append((target.misfit(features), features))
            if results[-1][0] <= target.tol:
                break
            size += size // 3
        return min(results, key=lambda result: result[0])[1]
