"""Green's functions of low rank, ``G(x, y) = F(x)ᵀ H(y)``: DecGreenNet and its tensor trains."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tnpde.core.context import isolated
from tnpde.core.fields.field import Field, as_field
from tnpde.core.functions.function import Function
from tnpde.core.kernels.contraction import Contraction, contraction
from tnpde.core.kernels.model import Model
from tnpde.core.kernels.neural_train import NeuralTrain
from tnpde.core.spaces.features import Derivative
from tnpde.core.spaces.grids import Grid

_RANK = 4


class LowRank(Model):
    """``u(x) = F(x)ᵀ (Σ_y w(y) H(y) g(y) + bias)``, with weights that sum to one.

    Attributes
    ----------
    trunk, branch : NeuralTrain
        ``F`` and ``H``. A dense network is a train of one core.
    grid : Grid
        The points ``y``. It may be replaced by any other with the same groups.
    bias : Parameter
        The response to the boundary data. It is trained only where there are some.
    source_tol : float
        How closely a source that is not separable is approximated, on a large grid.
    """

    source_tol = 1e-10

    def install(
        self, trunk: NeuralTrain, branch: NeuralTrain, grid: Grid, bias: Tensor | None = None
    ) -> None:
        """Replace the networks, the grid and the bias."""
        self.trunk, self.branch, self.grid = trunk, branch, grid
        start = trunk.log_scale.new_zeros(trunk.ranks[0]) if bias is None else bias
        self.bias = torch.nn.Parameter(start, requires_grad=bias is not None)

    @property
    def like(self) -> Tensor:
        return self.bias

    def _vanish(self) -> None:
        self.trunk.vanish_on(self.faces)

    def prepare(self, source: Field) -> Contraction:
        return contraction(source, self.grid, self.source_tol)

    def encode(self, prepared: Sequence[Contraction]) -> Tensor:
        return torch.stack([summed(self.branch) for summed in prepared]) + self.bias

    def respond(self, unit: Tensor, codes: Tensor, derivatives: Sequence[Derivative]) -> Tensor:
        return self.trunk(unit, codes, derivatives)

    def kernel(self, x: Any, y: Any) -> Tensor:
        """Values of ``G`` at pairs of points.

        Parameters
        ----------
        x, y : array_like, shape (n, d)
            A single row is paired with every row of the other.

        Returns
        -------
        Tensor, shape (n,)
        """
        x, y = (self.box.to_unit(points, self.like) for points in (x, y))
        x, y = paired(x, y)
        pairs = zip(x.split(self.points_at_once), y.split(self.points_at_once), strict=True)
        values = torch.cat([(self.trunk(a)[0] * self.branch(b)[0]).sum(1) for a, b in pairs])
        return values * values.new_tensor(-self.box.log_volume).exp()


def paired(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Two lists of points of equal length; a single point goes with each of the other list."""
    if len(x) != len(y) and 1 not in (len(x), len(y)):
        raise ValueError(f"x has {len(x)} points and y has {len(y)}; they are taken in pairs.")
    first, second = torch.broadcast_tensors(x, y)
    return first, second


class DecGreenNet(LowRank):
    """A Green's function ``F(x)ᵀ H(y)`` of two dense networks (the paper's equation 6).

    Parameters
    ----------
    domain : Box or PDE
    rank : int
        The size of ``F`` and ``H``.
    trunk, hidden : list of int
        The hidden widths of ``F`` and ``H``.
    grid : Grid, optional
        The points ``y``; by default about 256.
    **options
        ``activation`` ("tanh", "sin" or "relu3"), ``boundary`` ("exact" or "penalty"),
        ``raw_inputs`` and ``seed``.

    Examples
    --------
    >>> model = tn.DecGreenNet(tn.Box([(0, 1)] * 2))
    >>> model([[0.5, 0.5], [0.2, 0.7]], 1).shape
    torch.Size([2])
    """

    def __init__(
        self,
        domain: Any,
        rank: int = _RANK,
        trunk: Sequence[int] = (16, 16),
        hidden: Sequence[int] = (16, 16),
        grid: Grid | None = None,
        **options: Any,
    ) -> None:
        super().__init__(domain, **options)
        grid = self._scattered(grid)
        first, second = (self.architecture.train(grid.groups, [rank], h) for h in (trunk, hidden))
        self.install(first, second, grid)
        self.impose()


class DecGreenNetTT(LowRank):
    """DecGreenNet with ``H`` as a tensor train of networks (equation 12), or TT-C (14).

    Parameters
    ----------
    domain : Box or PDE
    rank : int, optional
        The size of ``F`` and ``H``.
    ranks : int or list of int, optional
        The inner ranks. Alternating solves treat both as limits, and choose them if they are
        not given; other optimisers then find a small default.
    groups : list of list of int, optional
        The axes of each core. The default is the grid's, or one axis a core.
    hidden : list of int, optional
        The hidden widths of each core's network, or one such list for each core. Alternating
        solves choose them if they are not given.
    trunk : list of int, optional
        Hidden widths that make ``F`` one dense network, as in the paper. By default it is a
        train like ``H``.
    grid : Grid, optional
        The default has Gauss nodes, or Sobol points if a group has more than three axes.
    **options
        As for ``DecGreenNet``.

    Examples
    --------
    >>> model = tn.DecGreenNetTT(tn.Box([(0, 1)] * 2), rank=3)
    >>> model([[0.5, 0.5], [0.2, 0.7]], 1).shape
    torch.Size([2])
    """

    def __init__(
        self,
        domain: Any,
        rank: int | None = None,
        ranks: int | Sequence[int] | None = None,
        groups: Sequence[Any] | None = None,
        hidden: Sequence[Any] | None = None,
        trunk: Sequence[int] | None = None,
        grid: Grid | None = None,
        **options: Any,
    ) -> None:
        super().__init__(domain, **options)
        sites = self._checked(grid).groups if grid and groups is None else self.box.groups(groups)
        widest = max(map(len, sites))
        if grid is None:
            gauss = widest <= 3
            grid = (
                Grid.gauss(self.box, 36 // widest, sites)
                if gauss
                else Grid.sobol(self.box, 1024, sites)
            )
        if self._checked(grid).groups != sites:
            raise ValueError(f"The grid has the groups {grid.groups}, but groups is {groups!r}.")
        inner = (
            list(ranks)
            if isinstance(ranks, Sequence)
            else [_RANK if ranks is None else ranks] * (len(sites) - 1)
        )
        if len(inner) != len(sites) - 1:
            raise ValueError(
                f"ranks has {len(inner)} entries, but there are {len(sites) - 1} inner bonds."
            )
        self.rank_limits = (rank, None if ranks is None else max(inner, default=1))
        self.fixed_widths = hidden is not None
        bonds = [_RANK if rank is None else rank, *inner]
        widths = (16 * widest,) if hidden is None else hidden
        if trunk is None:
            first = self.architecture.train(sites, bonds, widths)
        else:
            first = self.architecture.train((tuple(range(self.box.dim)),), bonds[:1], trunk)
        self.dense_trunk = trunk is not None
        self.install(first, self.architecture.train(sites, bonds, widths), grid)
        self.impose()

    @isolated()
    def function(self, source: Any) -> Function:
        """The model's answer to a source, which further training leaves alone.

        Parameters
        ----------
        source : field

        Returns
        -------
        Function
            Its error is not estimated.
        """
        with torch.no_grad():
            (code,) = self.encode([self.prepare(as_field(source, self.box, "The source"))])
        return self.trunk.function(self.box, code).with_estimate(float("nan"))
