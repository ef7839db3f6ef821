"""The first orthonormal polynomials of a law, and draws from the densities of their squares."""

from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from tnpde.core.spaces import legendre
from tnpde.core.spaces.laws import Law
from tnpde.core.spaces.partition import Partition

_CELLS = 2**13


class Polynomials:
    def __init__(self, law: Law | None, size: int) -> None:
        self.law, self.size, self.partition = law, size, Partition(degrees=(size - 1,), law=law)

    def __call__(self, x: Tensor) -> Tensor:
        """Values ``(size, N)`` at points of the unit interval."""
        return legendre.evaluate(self.partition, x).T

    @cached_property
    def _envelope(self) -> tuple[np.ndarray, np.ndarray]:
        """The distribution function of the density ``Σ p_k² ρ``, as a table."""
        edges = (1 - np.cos(np.linspace(0, np.pi, _CELLS + 1))) / 2
        if self.law:
            edges = np.unique(np.r_[edges, self.law.quantile(edges)])
        masses = self.law.mass(edges[:-1], edges[1:]) if self.law else np.diff(edges)
        squares = self(torch.from_numpy(edges[:-1] + np.diff(edges) / 2)).square().sum(0).numpy()
        total = np.r_[0, np.cumsum(masses.clip(min=0) * squares)]
        return total / total[-1], edges

    def optimal(self, count: int, rng: np.random.Generator) -> Tensor:
        """Draws from that density."""
        return torch.from_numpy(np.interp(rng.random(count), *self._envelope))

    def draw(self, coefficients: Tensor, rng: np.random.Generator) -> Tensor:
        """For each column ``c``, a draw from the density ``(Σ c_k p_k)² ρ``. By Cauchy-Schwarz it
        lies below the envelope, whose draws are accepted one time in ``size``."""
        unit = coefficients.cpu() / coefficients.cpu().norm(dim=0).clamp(min=1e-300)
        result, todo = unit.new_zeros(unit.shape[1]), unit.any(0).nonzero()[:, 0]
        while len(todo):
            tries = int(np.clip(4096 // len(todo), 1, 4 * self.size))
            x = self.optimal(len(todo) * tries, rng)
            values = self(x).unflatten(1, (len(todo), tries))
            odds = (values * unit[:, todo, None]).sum(0).square() / values.square().sum(0)
            accepted = torch.from_numpy(rng.random(odds.shape)) < odds
            result[todo] = x.view(-1, tries).gather(1, accepted.byte().argmax(1, keepdim=True))[
                :, 0
            ]
            todo = todo[~accepted.any(1)]
        return result.to(coefficients)


polynomials = lru_cache(maxsize=512)(Polynomials)
