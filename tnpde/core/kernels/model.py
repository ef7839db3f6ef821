"""What all models of a solution operator share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tnpde.core.context import isolated
from tnpde.core.fields.field import Field, as_field
from tnpde.core.kernels.neural_train import Architecture
from tnpde.core.spaces.box import Box, Face
from tnpde.core.spaces.features import Derivative
from tnpde.core.spaces.grids import Grid


class Model(nn.Module, ABC):
    """A map from a source to a solution, called as ``model(points, source)``.

    A subclass splits it in two: ``encode`` sees the source and ``respond`` sees the points, so
    training pays for each source once a step.

    Parameters
    ----------
    domain : Box or PDE
    activation : {"tanh", "sin", "relu3"}
    boundary : {"exact", "penalty"}
        Whether zero Dirichlet conditions are built in, by a factor that vanishes on the faces,
        or left to the loss. Training takes the faces from its PDE; until then it is all of them.
    raw_inputs : bool
        Give the networks the box's own coordinates, not those of (-1, 1).
    seed : int
    """

    points_at_once = 4096

    def __init__(
        self,
        domain: Any,
        *,
        activation: str = "tanh",
        boundary: str = "exact",
        raw_inputs: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.box = getattr(domain, "domain", domain)
        if not isinstance(self.box, Box):
            raise TypeError(f"A model needs a Box or a PDE, not {domain!r:.60}.")
        if boundary not in ("exact", "penalty"):
            raise ValueError(f"boundary must be 'exact' or 'penalty', not {boundary!r}.")
        self.boundary = boundary
        self.architecture = Architecture(
            self.box, activation, raw_inputs, np.random.default_rng(seed)
        )
        self.faces: set[Face] = set()

    def impose(self, faces: set[Face] | None = None) -> None:
        """Vanish on these faces, or on all, unless the boundary is left to a penalty."""
        if faces is None:
            faces = {Face(axis, side) for axis in range(self.box.dim) for side in (0, 1)}
        self.faces = set(faces) if self.boundary == "exact" else set()
        self._vanish()

    @abstractmethod
    def _vanish(self) -> None:
        """Pass ``faces`` on to the networks."""

    @abstractmethod
    def prepare(self, source: Field) -> Any:
        """The work on a source that does not depend on the parameters."""

    @abstractmethod
    def encode(self, prepared: Sequence[Any]) -> Tensor:
        """What the model keeps of K prepared sources, as ``(K, ...)``."""

    @abstractmethod
    def respond(self, unit: Tensor, codes: Tensor, derivatives: Sequence[Derivative]) -> Tensor:
        """Derivatives ``(C, N, K)`` of the solutions at points ``(N, d)`` of the unit box."""

    @property
    def like(self) -> Tensor:
        """A tensor with the model's dtype and device."""
        return next(self.parameters())

    @isolated()
    def forward(self, points: Any, source: Any = 0) -> Tensor:
        """The model's solution for a source.

        Parameters
        ----------
        points : array_like, shape (n, d)
        source : field

        Returns
        -------
        Tensor, shape (n,)
        """
        unit = self.box.to_unit(points, self.like)
        codes = self.encode([self.prepare(as_field(source, self.box, "The source"))])
        chunks = unit.split(self.points_at_once)
        return torch.cat([self.respond(chunk, codes, [()])[0, :, 0] for chunk in chunks])

    def _checked(self, grid: Grid) -> Grid:
        if not isinstance(grid, Grid):
            raise TypeError(f"grid must be a Grid, not {grid!r:.60}.")
        if grid.box != self.box:
            raise ValueError(f"The grid lies on {grid.box}, but the domain is {self.box}.")
        return grid

    def _scattered(self, grid: Grid | None) -> Grid:
        """A grid as one group of all axes. The default has about 256 points."""
        everything = [range(self.box.dim)]
        if grid is not None:
            return self._checked(grid).flattened()
        if self.box.dim <= 2:
            return Grid.gauss(self.box, 16, everything)
        return Grid.sobol(self.box, 256, everything)
