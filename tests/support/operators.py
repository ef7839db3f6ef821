"""Small operators with coupled sites, as an MPO and as a dense matrix."""

from functools import reduce
from typing import NamedTuple

import numpy as np
import torch

from tnpde.core.linalg.pencil import Pencil
from tnpde.core.tensors.mpo import ProductTerm, mpo_from_products


class Chain(NamedTuple):
    mpo: list
    pencils: list
    dense: np.ndarray


def chain(sizes, seed, coupling=1.0, skew=0.0):
    """Sites with the eigenvalues ``k²`` of a Laplacian, and a positive product for each pair of
    neighbours. ``skew`` adds a skew-symmetric part to each site."""
    rng, matrices, pencils = np.random.default_rng(seed), {}, []
    for site, n in enumerate(sizes):
        rotation, other = np.linalg.qr(rng.standard_normal((2, n, n))).Q
        spectrum = rng.uniform(1, 2) * np.arange(1, n + 1) ** 2
        stiffness = rotation * spectrum @ rotation.T + skew * (other - other.T)
        matrices[site, "stiffness"] = stiffness
        matrices[site, "coupling"] = other * rng.random(n) @ other.T
        pencils.append(Pencil(torch.from_numpy(stiffness)))
    sites = range(len(sizes))
    terms = [ProductTerm(1.0, k, {k: (k, "stiffness")}) for k in sites]
    if coupling:
        terms += [
            ProductTerm(coupling, k, {j: (j, "coupling") for j in (k - 1, k)}) for k in sites[1:]
        ]

    def dense(term):
        factors = (matrices.get(term.labels.get(k), np.eye(n)) for k, n in enumerate(sizes))
        return term.weight * reduce(np.kron, factors)

    def entry(label):
        return torch.from_numpy(matrices[label])[None, :, :, None]

    mpo = [core.filled(entry) for core in mpo_from_products(terms, len(sizes), lambda _: (1, 1))]
    return Chain(mpo, pencils, sum(map(dense, terms)))
