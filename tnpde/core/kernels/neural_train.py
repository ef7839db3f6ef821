"""A tensor train with an open leg, whose cores come from networks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tnpde.core.functions.function import Function
from tnpde.core.limits import MAX_BYTES
from tnpde.core.spaces.box import Box, Face, Groups
from tnpde.core.spaces.features import Derivative
from tnpde.core.spaces.grids import Grid
from tnpde.core.spaces.networks import MLP, Perceptron, initial, standard_span, together
from tnpde.core.tensors import export
from tnpde.core.tensors.train import Train, normalized

_BATCH = 8  # networks that run together; the working memory is then the same for any dimension


@dataclass(frozen=True)
class Architecture:
    """What the networks of a model share. With ``raw_inputs`` they see the box's own
    coordinates, as in the paper, and otherwise (-1, 1)."""

    box: Box
    activation: str
    raw_inputs: bool
    rng: np.random.Generator

    def network(self, axes: Sequence[int], widths: Sequence[int]) -> Perceptron:
        ends = np.array([self.box.low[list(axes)], self.box.high[list(axes)]])[:, None]
        span = torch.from_numpy(ends) if self.raw_inputs else standard_span(len(axes))
        return Perceptron(
            initial(len(axes), widths, self.activation, self.rng), self.activation, (), span
        )

    def head(self, left: int, size: int, right: int) -> Tensor:
        return torch.from_numpy(self.rng.uniform(-1, 1, (left, size, right)) / (size - 1) ** 0.5)

    def train(self, groups: Groups, ranks: Sequence[int], hidden: Sequence[Any]) -> NeuralTrain:
        """``ranks`` start with the open leg. ``hidden`` is a list of widths, or one such list
        for each group."""
        nested = isinstance(hidden, Sequence) and len(hidden) and isinstance(hidden[0], Sequence)
        if nested and len(hidden) != len(groups):
            raise ValueError(f"hidden has {len(hidden)} lists, but there are {len(groups)} cores.")
        if not all(isinstance(rank, int | np.integer) and rank > 0 for rank in ranks):
            raise ValueError(f"Ranks must be positive integers, not {list(ranks)[:8]!r}.")
        widths = (
            hidden if nested else [[hidden] if isinstance(hidden, int) else hidden] * len(groups)
        )
        networks = list(map(self.network, groups, widths))
        bonds = list(pairwise([*ranks, 1]))
        if (
            8 * sum(r * s * net.size for (r, s), net in zip(bonds, networks, strict=True))
            > MAX_BYTES
        ):
            raise ValueError(f"Cores of rank {max(ranks)} are past the memory limit.")
        heads = [self.head(r, net.size, s) for (r, s), net in zip(bonds, networks, strict=True)]
        if self.activation != "relu3":  # near the identity, or a long product would vanish
            for head in heads[1:]:
                head *= 1 / len(heads)
                head[:, 0].diagonal().add_(1.0)
        return NeuralTrain(groups, networks, heads)


class NeuralTrain(nn.Module):
    """``x ↦ exp(log_scale) · core_1(x_1) ⋯ core_m(x_m)``, a vector of size ``ranks[0]``.

    Each core is ``network(x_k) @ head``, of the axes in its group, on the unit box.
    """

    log_scale: Tensor

    def __init__(
        self,
        groups: Groups,
        networks: Sequence[Perceptron],
        heads: Sequence[Tensor],
        log_scale: float = 0.0,
    ) -> None:
        super().__init__()
        self.groups = groups
        self.networks: Sequence[MLP] = nn.ModuleList(map(MLP, networks))  # type: ignore[assignment]
        self.heads = nn.ParameterList(head.detach().contiguous().clone() for head in heads)
        self.register_buffer("log_scale", heads[0].new_tensor(log_scale))

    @property
    def ranks(self) -> tuple[int, ...]:
        return (*(len(head) for head in self.heads), 1)

    def vanish_on(self, faces: set[Face]) -> None:
        for group, network in zip(self.groups, self.networks, strict=True):
            network.faces = local_faces(group, faces)

    def _backwards(
        self, points: Callable[[int], Tensor], derivatives: Callable[[int], tuple[Derivative, ...]]
    ) -> Iterator[tuple[int, Tensor]]:
        """The features ``(C, N, n)`` of each site, from the last to the first."""
        networks = list(self.networks)

        def kind(site: int) -> Any:
            return networks[site].signature, points(site).shape, derivatives(site)

        for (*_, wanted), run in groupby(reversed(range(len(networks))), kind):
            sites = list(run)
            for batch in (sites[k : k + _BATCH] for k in range(0, len(sites), _BATCH)):
                x = torch.stack([points(site) for site in batch])
                jets = together([networks[site] for site in batch]).jet(x, wanted)
                yield from zip(batch, jets.unbind(1), strict=True)

    def factors_backwards(self, grid: Grid) -> Iterator[tuple[Tensor, Tensor]]:
        """Each site's features ``(p, n)`` on a grid and its head, one at a time from the last."""
        if grid.groups != self.groups:
            raise ValueError(f"The grid has the groups {grid.groups}, but the train {self.groups}.")
        heads = list(self.heads)
        for site, features in self._backwards(
            lambda k: grid.rules[k].nodes.to(heads[0]), lambda k: ((),)
        ):
            yield features[0], heads[site]

    def cores_backwards(self, grid: Grid) -> Iterator[Tensor]:
        """Their products, the cores ``(r, p, s)``. They lack the scale."""
        return (features @ head for features, head in self.factors_backwards(grid))

    def to_tensorly(self, grid: Grid) -> Any:
        """The values on a grid as a ``TTTensor``, with the open leg first. Gradients pass."""
        shapes = zip(self.ranks, grid.shape, self.ranks[1:], strict=False)
        export.check_size(shapes, "Use a smaller grid.")
        cores = list(self.cores_backwards(grid))[::-1]
        leg = torch.diag(cores[0].new_ones(len(cores[0])))[None]
        return export.to_tt(Train.of([leg, *cores], self.log_scale))

    def forward(
        self, unit: Tensor, codes: Tensor | None = None, derivatives: Sequence[Derivative] = ((),)
    ) -> Tensor:
        """Derivatives ``(C, N, K)`` of the combinations ``codes (K, r)`` of the outputs, or of
        the outputs themselves, at points ``(N, d)``."""
        local = [
            [tuple(g.index(a) for a in derivative if a in g) for derivative in derivatives]
            for g in self.groups
        ]
        distinct = [tuple(dict.fromkeys(site_derivatives)) for site_derivatives in local]
        heads = list(self.heads)
        heads[0] = heads[0] if codes is None else torch.tensordot(codes, heads[0], 1)
        state = unit.new_ones(len(derivatives), len(unit), 1)
        logs = self.log_scale.expand(len(unit))
        for site, features in self._backwards(
            lambda k: unit[:, list(self.groups[k])], distinct.__getitem__
        ):
            matrices = torch.tensordot(features, heads[site], ([2], [1]))  # (C', N, r, s)
            index = [distinct[site].index(derivative) for derivative in local[site]]
            state = (matrices[index] * state[:, :, None]).sum(3)
            if site % 8 == 7:
                state, log = normalized(state.transpose(0, 1))
                state, logs = state.transpose(0, 1), logs + log
        return state * logs.exp()[:, None]

    def function(self, box: Box, code: Tensor) -> Function:
        """One combination of the outputs, as it is now."""
        heads = [head.detach().double().clone() for head in self.heads]
        heads[0] = torch.tensordot(code.detach().double()[None], heads[0], 1)
        features = [network.frozen() for network in self.networks]
        return Function(box, features, Train.of(heads, float(self.log_scale)), self.groups)


def local_faces(group: Sequence[int], faces: set[Face]) -> tuple[Face, ...]:
    """Those of the faces that belong to a group, with its axes numbered from zero."""
    return tuple(Face(k, s) for k, axis in enumerate(group) for s in (0, 1) if (axis, s) in faces)
