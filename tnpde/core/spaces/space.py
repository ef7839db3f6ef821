"""What adaptive refinement asks of the functions of one site, whatever they are."""

from collections.abc import Mapping
from typing import Protocol, Self, TypeVar

from torch import Tensor

from tnpde.core.spaces.features import Features
from tnpde.core.spaces.partition import Partition

Indicator = TypeVar("Indicator", contravariant=True)
ModeVectors = Mapping[Partition, Tensor]  # columns of Legendre coefficients, of norm about one


class Space(Protocol[Indicator]):
    """A finite space of functions of one site: polynomials, finite elements or a network."""

    @property
    def size(self) -> int:
        """The number of its functions."""

    def refined(self, indicator: Indicator, tol: float) -> "Space[Indicator]":
        """A space that should miss no more than ``tol`` of what the indicator shows."""


class NestedSpace(Space[Tensor], Protocol):
    """A space of one axis with a richer one around it, so that two levels estimate its error.

    Its indicator is a solution's mode vectors, as columns over the Legendre basis or the Fourier
    modes of the enriched space.
    """

    def __hash__(self) -> int: ...

    def features(self) -> Features: ...

    def enriched(self) -> Self:
        """A space that contains this one, and whose error is a small part of this one's."""

    def resolving(self, data: ModeVectors, tol: float) -> "NestedSpace":
        """The space, refined until it sees the data. Two levels that both miss a wave would agree
        on a solution without it."""

    def projection_error(self, vectors: Tensor) -> float:
        """How much this space misses of a solution in the enriched one."""

    def refined(self, indicator: Tensor, tol: float) -> "NestedSpace": ...
