"""The losses of a train trunk as products of one-site quadratures: no sampling, cost O(d)."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from tnpde.core.functions.grouping import grouped
from tnpde.core.functions.separated import Separated
from tnpde.core.kernels.contraction import Separable
from tnpde.core.kernels.low_rank import DecGreenNetTT
from tnpde.core.spaces.features import Features
from tnpde.core.spaces.grids import Grid, gauss_rule
from tnpde.core.spaces.partition import CONSTANT, Partition, integrating, union
from tnpde.core.tensors.mpo import bilinear
from tnpde.core.tensors.train import Train, inner
from tnpde.solver.discretisation.tensor.assembly import Label, assemble, pattern, site_matrix
from tnpde.solver.problems.weak_form import WeakTerm


class Integrals:
    """Means over the box of a model's solutions, for an operator given by its terms.

    The quadrature follows the networks as they train, so a unit cannot hide between its nodes.
    """

    def __init__(
        self, model: DecGreenNetTT, terms: Sequence[WeakTerm], sources: Sequence[Separated]
    ):
        self.model, self.sources, self.groups = model, sources, model.trunk.groups
        self.pattern = pattern(terms, self.groups)
        self._data: dict[int, Partition] = {}
        for function in (*sources, *(c for _, c, _ in terms if c is not None)):
            for axis, part in zip(function.axes, function.partitions, strict=True):
                self._data[axis] = union(self._data.get(axis, part), part)

    def _features(self) -> list[Features]:
        """The live networks, on the partitions that they need now."""
        features: list[Features] = []
        for network in self.model.trunk.networks:
            live = network.features()
            live.partitions = network.frozen().partitions
            features.append(live)
        return features

    def _grid(self, features: Sequence[Features]) -> Grid:
        def rule(axis: int, partition: Partition) -> Partition:
            return integrating(partition, partition, *[self._data.get(axis, CONSTANT)] * 2)

        sites = zip(self.groups, features, strict=True)
        rules = (gauss_rule(*map(rule, group, network.partitions)) for group, network in sites)
        return Grid(self.model.box, self.groups, tuple(rules))

    def energy(self, codes: Tensor) -> Tensor:
        """The mean over the sources of ``½ a(u, u) - (g, u)``."""
        trunk, features, like = self.model.trunk, self._features(), self.model.like
        masses = [
            site_matrix(Label(None, ()), network, network, like)[0, :, :, 0] for network in features
        ]
        matrix, log = bilinear(
            assemble(self.pattern, features, features, like), list(trunk.heads), masses
        )
        grid = self._grid(features)
        loads = torch.stack([Separable(source, grid)(trunk) for source in self.sources])
        return (
            (codes * (codes @ matrix * (log + 2 * trunk.log_scale).exp() / 2 - loads)).sum(1).mean()
        )

    def residual(self, codes: Tensor) -> Tensor:
        """The mean over the sources of ``‖L u - g‖²``. The square is expanded, so it shows no
        relative residual below 1e-8."""
        trunk, features, like = self.model.trunk, self._features(), self.model.like
        rules, applied = [rule.to(like) for rule in self._grid(features).rules], []
        for core, network, head, (nodes, weights) in zip(
            self.pattern, features, trunk.heads, rules, strict=True
        ):
            dense = core.filled(partial(_collocated, network, nodes)).dense(network.values(nodes))
            block = torch.einsum("apnb,rns->arpbs", dense, head) * weights.sqrt()[:, None, None]
            applied.append(block.flatten(3).flatten(0, 1))
        total = like.new_zeros(())
        for code, source in zip(codes, self.sources, strict=True):
            left = Train.of(
                [torch.tensordot(code[None], applied[0], 1), *applied[1:]], trunk.log_scale
            )
            sites, log_weights = grouped(source, self.groups)
            cores = (
                site.at(n) * w.sqrt()[:, None] for site, (n, w) in zip(sites, rules, strict=True)
            )
            square, a = inner(left, left)
            cross, b = inner(left, Train(tuple(cores), log_weights.to(like)))
            total = total + square * a.exp() - 2 * cross * b.exp() + math.exp(2 * source.log_norm)
        return total / len(codes)


def _collocated(features: Features, nodes: Tensor, label: Label) -> Tensor:
    """The block ``(ρ, p, n, σ)`` that applies a label to the features at the nodes."""
    values = features.jet(nodes, [tuple(f.axis for f in label.factors for _ in range(f.trial))])[0]
    if label.coefficient is None:
        return values[None, :, :, None]
    return label.coefficient.at(nodes)[0][:, :, None] * values[:, :, None]
