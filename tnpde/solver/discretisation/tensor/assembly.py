"""Weak forms as trains of matrices."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnpde.core.functions.grouping import Site, grouped
from tnpde.core.spaces import legendre
from tnpde.core.spaces.box import Groups
from tnpde.core.spaces.features import Features
from tnpde.core.spaces.grids import gauss_rule
from tnpde.core.spaces.partition import CONSTANT, Partition, integrating
from tnpde.core.tensors.mpo import Nodal, ProductTerm, SparseCore, mpo_from_products
from tnpde.solver.problems.weak_form import MEAN, UPWIND, Factor, WeakTerm

_KEPT = 64  # tables of values at nodes, which neighbouring sites share


class Label(NamedTuple):
    """A term's part on one site: its coefficient there, and its factors by local axis."""

    coefficient: Site | None
    factors: tuple[Factor, ...]

    @property
    def ranks(self) -> tuple[int, int]:
        return (1, 1) if self.coefficient is None else self.coefficient.ranks


def pattern(terms: Sequence[WeakTerm], groups: Groups) -> list[SparseCore]:
    """The operator train with labels for entries. It holds for any features."""
    place = {axis: (site, k) for site, group in enumerate(groups) for k, axis in enumerate(group)}
    spans: dict[int, tuple[float, dict[int, Label]]] = {id(None): (1.0, {})}
    products = []
    for weight, coefficient, factors in terms:
        if id(coefficient) not in spans:
            assert coefficient is not None
            touched = [place[axis][0] for axis in coefficient.axes]
            sites, log_weight = grouped(coefficient, groups[min(touched) : max(touched) + 1])
            plain = {k: Label(site, ()) for k, site in enumerate(sites, min(touched))}
            spans[id(coefficient)] = float(log_weight.exp()), plain
        scale, labels = spans[id(coefficient)]
        labels = dict(labels)
        for factor in factors:
            site, axis = place[factor.axis]
            label = labels.get(site, Label(None, ()))
            labels[site] = label._replace(factors=(*label.factors, factor._replace(axis=axis)))
        products.append(ProductTerm(weight * scale, max(place[f.axis][0] for f in factors), labels))
    return mpo_from_products(products, len(groups), lambda label: label.ranks)


def assemble(
    cores: Sequence[SparseCore], tests: Sequence[Features], trials: Sequence[Features], like: Tensor
) -> list[SparseCore]:
    """A pattern with its matrices. The blocks that it leaves as the identity stand for the mass
    matrix, which is the identity where the features are orthonormal."""
    known: dict[Hashable, Any] = {}

    jets: dict[Hashable, Any] = {}

    def fill(core: SparseCore, test: Features, trial: Features) -> SparseCore:
        if len(jets) > _KEPT:
            jets.clear()

        def entry(label: Label) -> Any:
            key = (label, id(test), id(trial))
            if key not in known:
                known[key] = site_matrix(label, test, trial, like, jets)
            return known[key]

        return core.filled(entry)

    return list(map(fill, cores, tests, trials))


@lru_cache(maxsize=64)
def _rule(axes: tuple[Partition | int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """The product of the Gauss rules of partitions, and of the single points of sides."""
    nodes, weights = gauss_rule(*(CONSTANT if isinstance(axis, int) else axis for axis in axes))
    if sides := {k: float(axis) for k, axis in enumerate(axes) if isinstance(axis, int)}:
        nodes = nodes.clone()
        nodes[:, list(sides)] = torch.from_numpy(np.array(list(sides.values())))
    return nodes.to(device), weights.to(device)


def site_matrix(
    label: Label,
    test: Features,
    trial: Features,
    like: Tensor,
    known: dict[Hashable, Any] | None = None,
) -> Any:
    """The block ``(ρ, m, n, σ)`` of one label, by a quadrature that is exact for it. Calls that
    share ``known`` share the values of their features at the nodes."""
    coefficient, factors = label
    weighted = [CONSTANT] * test.dim if coefficient is None else coefficient.partitions
    partitions = list(map(integrating, test.partitions, trial.partitions, weighted))
    sides: dict[int, int] = {f.axis: f.side for f in factors if f.side in (0, 1)}
    rule = tuple(sides.get(k, part) for k, part in enumerate(partitions))
    known = {} if known is None else known

    def kept(compute: Callable[[], Any], *key: Hashable) -> Any:
        if key not in known:
            known[key] = compute()
        return known[key]

    nodes, weights = (part.to(like) for part in _rule(rule, like.device))
    of_test = tuple(factor.axis for factor in factors for _ in range(factor.test))
    of_trial = tuple(factor.axis for factor in factors for _ in range(factor.trial))
    left = kept(lambda: test.jet(nodes, [of_test])[0], id(test), of_test, rule)
    right = kept(lambda: trial.jet(nodes, [of_trial])[0], id(trial), of_trial, rule)
    if any(factor.side == MEAN for factor in factors):
        return torch.outer(weights @ left, weights @ right)[None, :, :, None]
    if any(factor.side == UPWIND for factor in factors):
        jumps = legendre.jumps(test.partitions[0]).to(like)
        return (left.T @ (weights[:, None] * right) + jumps)[None, :, :, None]
    values = weights[None, :, None]
    if coefficient is not None:
        values = values * kept(lambda: coefficient.at(nodes)[0], coefficient, rule)
    block, (r, s) = Nodal(left, values.transpose(0, 1).contiguous(), right), label.ranks
    size = left.shape[1]
    cheaper = r * s >= 64 and 2 * len(nodes) * (r * s + (r + s) * size) < r * s * size**2
    return block if cheaper else block.dense()
