"""Weak forms as trains of matrices."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnpde.core.functions.grouping import Site, grouped
from tnpde.core.spaces import legendre
from tnpde.core.spaces.box import Groups
from tnpde.core.spaces.features import Features
from tnpde.core.spaces.grids import gauss_rule
from tnpde.core.spaces.partition import CONSTANT, integrating
from tnpde.core.tensors.mpo import Nodal, ProductTerm, SparseCore, mpo_from_products
from tnpde.solver.problems.weak_form import MEAN, UPWIND, Factor, WeakTerm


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

    def fill(core: SparseCore, test: Features, trial: Features) -> SparseCore:
        def entry(label: Label) -> Any:
            key = (label, id(test), id(trial))
            if key not in known:
                known[key] = site_matrix(label, test, trial, like)
            return known[key]

        return core.filled(entry)

    return list(map(fill, cores, tests, trials))


def site_matrix(label: Label, test: Features, trial: Features, like: Tensor) -> Any:
    """The block ``(ρ, m, n, σ)`` of one label, by a quadrature that is exact for it."""
    coefficient, factors = label
    weighted = [CONSTANT] * test.dim if coefficient is None else coefficient.partitions
    partitions = list(map(integrating, test.partitions, trial.partitions, weighted))
    sides = {factor.axis: factor.side for factor in factors if factor.side in (0, 1)}
    nodes, weights = gauss_rule(*(CONSTANT if k in sides else p for k, p in enumerate(partitions)))
    if sides:
        nodes = nodes.clone()
        nodes[:, list(sides)] = torch.from_numpy(np.array(list(sides.values()), dtype=float))
    nodes, weights = nodes.to(like), weights.to(like)
    of_test = tuple(factor.axis for factor in factors for _ in range(factor.test))
    of_trial = tuple(factor.axis for factor in factors for _ in range(factor.trial))
    right = trial.jet(nodes, [of_trial])[0]
    left = right if test is trial and of_test == of_trial else test.jet(nodes, [of_test])[0]
    if any(factor.side == MEAN for factor in factors):
        return torch.outer(weights @ left, weights @ right)[None, :, :, None]
    if any(factor.side == UPWIND for factor in factors):
        jumps = legendre.jumps(test.partitions[0]).to(like)
        return (left.T @ (weights[:, None] * right) + jumps)[None, :, :, None]
    values = weights[None, :, None]
    if coefficient is not None:
        values = values * coefficient.at(nodes)[0]
    block, (r, s) = Nodal(left, values.transpose(0, 1).contiguous(), right), label.ranks
    size = left.shape[1]
    cheaper = r * s >= 64 and 2 * len(nodes) * (r * s + (r + s) * size) < r * s * size**2
    return block if cheaper else block.dense()
