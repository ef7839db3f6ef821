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
from tnpde.core.spaces.networks import Network, Perceptron, initial, standard_span
from tnpde.solver.discretisation.fitted import hidden
from tnpde.solver.discretisation.fitted.site_loss import SiteLoss

_LEAST = 3  # units, so that even the layer of a constant has a spectrum and can be tuned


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


Kind = Neural | Callable[[int], Features]  # the latter gives a user's features of some size


@dataclass(frozen=True)
class FittedSpace:
    """The ``Space`` of one site's features. Its indicator is a ``SiteLoss``."""

    kind: Kind
    rng: np.random.Generator
    deadline: Deadline
    features: Features | None = None
    fixed: bool = False  # whether the features are a network that must keep its shape

    @property
    def size(self) -> int:
        return 0 if self.features is None else self.features.size

    def refined(self, indicator: SiteLoss, tol: float) -> Self:
        """The space whose features have a misfit of ``tol``, or as near as can be had."""
        if isinstance(self.kind, Neural):
            return replace(self, features=self._network(self.kind, indicator, tol))
        return replace(self, features=self._sized(self.kind, indicator, tol))

    def _network(self, kind: Neural, loss: SiteLoss, tol: float) -> Features:
        start, deadline = self.features, self.deadline
        assert isinstance(start, Network | None)
        span = start.span if start else standard_span(loss.dim)

        def drawn(width: int) -> Perceptron:
            layers = initial(loss.dim, [width], "tanh", self.rng)
            return Perceptron(layers, "tanh", loss.faces, span, loss.law)

        if not self.fixed and kind.width is None:
            assert isinstance(start, Perceptron | None)
            if kind.trained:
                return self._grown(start or hidden.empty(loss, span), loss, tol)
            return self._sized(drawn, loss, tol)
        network = start or drawn(kind.width or 0)
        if not kind.trained or loss.misfit(network) <= tol:
            return network
        if not isinstance(network, Perceptron) or len(network.layers) > 1:
            network = hidden.descended(network, loss, tol, deadline)
        if not isinstance(network, Perceptron):
            return network
        rivals = [network]
        if len(network.layers) == 1 and network.activation == "tanh":
            rivals.append(self._built_up(loss, tol, span, network.size - 1))
        return min((hidden.trained(n, loss, tol, 60, deadline) for n in rivals), key=loss.misfit)

    def _grown(self, network: Perceptron, loss: SiteLoss, tol: float) -> Perceptron:
        """The network, with units added until training can remove the rest of the misfit."""
        most, deadline = min(500, len(loss.nodes) // 2), self.deadline
        convergence = Convergence(loss.misfit(network))
        while convergence.errors[-1] > tol and network.size <= most:
            if convergence.stalled(3) or deadline.passed:
                break
            # Moving a unit gains far more than adding one, but costs more the wider the layer is.
            width = min(most, network.size + 3 + network.size * loss.dim // 4)
            network = hidden.grown(network, loss, tol, width, self.rng, deadline)
            network = min(
                [network, *hidden.spread(network, loss, network.size - 1)], key=loss.misfit
            )
            network = hidden.trained(network, loss, tol, min(15, 600 // network.size), deadline)
            convergence.record(loss.misfit(network))
        return hidden.filled(network, loss, _LEAST, self.rng) if network.size <= _LEAST else network

    def _built_up(self, loss: SiteLoss, tol: float, span: Tensor, width: int) -> Perceptron:
        """A network of the given width, trained as it grows."""
        network, deadline = hidden.empty(loss, span), self.deadline
        for share in (0.25, 0.5, 0.75, 1.0):
            network = hidden.grown(network, loss, 0.0, round(share * width), self.rng, deadline)
            network = hidden.trained(network, loss, tol, 10, deadline)
        return hidden.filled(network, loss, width, self.rng)

    def _sized(self, make: Callable[[int], Features], loss: SiteLoss, tol: float) -> Features:
        """The best of the features at growing sizes."""
        results: list[tuple[float, Features]] = []
        size = 8
        while not (results and self.deadline.passed):
            if results and size >= len(loss.nodes):
                gaining = len(results) > 2 and results[-1][0] < results[-3][0] / 4
                if not (gaining and loss.dim == 1 and size < MAX_FEATURES / 2):
                    break
                loss = loss.for_size(size)
            features = make(size)
            if not isinstance(features, Features) or features.dim != loss.dim:
                raise TypeError(
                    f"features must map a size to Features of {loss.dim} axes, but gave "
                    f"{features!r}."
                )
            results.append((loss.misfit(features), features))
            if results[-1][0] <= tol:
                break
            size += size // 3
        return min(results, key=lambda result: result[0])[1]
