"""The general solver: alternating sweeps that adapt the ranks (AMEn).

Beside the solution it keeps a train of low rank that approximates the preconditioned residual,
which is roughly the error. Each step solves for one core, truncates it, and widens its bond by
that error's directions. The preconditioner is the inverse of the operator's separable part, which
stays a Kronecker sum under projection and is inverted exactly there.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnpde.core.adapt import PATIENCE, Convergence
from tnpde.core.context import Deadline
from tnpde.core.limits import MAX_BYTES, AccuracyError, Stalled
from tnpde.core.linalg.kronecker import KroneckerInverse, Pencil
from tnpde.core.linalg.local import LocalSystem, close
from tnpde.core.tensors.mpo import IDENTITY, MPO, SparseCore
from tnpde.core.tensors.plans import shared
from tnpde.core.tensors.rounding import left_singular, rank_within, rounded
from tnpde.core.tensors.train import Train

_MAX_SWEEPS = 60


@dataclass(frozen=True)
class LinearSystem:
    """``operator @ x = Σ volume - operator @ lift``, on the first ``len(pencil.values)``
    functions of each site.

    ``pencils`` are the separable part; ``contrast`` is about how far it is from the whole, and
    None says that they are equal. Its eigenvalues are kept ``floor`` away from zero.
    """

    operator: MPO
    pencils: Sequence[Pencil]
    volume: Sequence[Train]
    lift: Train | None
    floor: float
    contrast: float | None
    skew: bool  # whether the preconditioner needs the skew part
    share: float = 0.25  # of the tolerance, for truncation


class Outcome(NamedTuple):
    """The solution, its relative algebraic error, and what stopped the sweeps short, if any."""

    train: Train
    error: float
    failure: AccuracyError | None = None


class ResidualTerm:
    """``weight · operator @ cores`` in the residual, as the current sweep's direction sees it."""

    def __init__(self, weight: float, operator: MPO, cores: list[Tensor]) -> None:
        self.weight, self.operator, self.cores = weight, list(operator), cores
        self._mirror = shared(SparseCore.flipped, operator)[::-1]

    def flip(self) -> None:
        self.operator, self._mirror = self._mirror, self.operator
        self.cores = [core.transpose(0, 2) for core in reversed(self.cores)]


class Environments:
    """The projections of every term, and of the separable part, on a train's orthonormal cores.

    Bonds up to the current site hold what lies to their left, and the others what lies right.
    """

    def __init__(self, terms: list[ResidualTerm], like: Tensor) -> None:
        self.terms, bonds = terms, len(terms[0].cores) + 1
        self.blocks = [[like.new_ones(1, 1, 1)] * len(terms)] * bonds
        self.pencils = [Pencil(like.new_zeros(1, 1))] * bonds

    def push(self, k: int, term: int, size: int, core: Tensor | None = None) -> Tensor:
        product = self.terms[term]
        return product.operator[k].push(
            self.blocks[k][term], product.cores[k] if core is None else core, size
        )

    def close(self, k: int, pushed: Sequence[Tensor]) -> Tensor:
        """The sum of the first terms, with this environment on the right of site ``k``."""
        parts = zip(self.terms, pushed, self.blocks[k + 1], strict=False)
        return torch.stack(
            [term.weight * close(p, environment) for term, p, environment in parts]
        ).sum(0)

    def advance(self, k: int, core: Tensor, pushed: Sequence[Tensor], site: Pencil) -> None:
        columns = core.flatten(0, 1).T
        self.blocks[k + 1] = [columns @ part.flatten(1, 2) for part in pushed]
        self.pencils[k + 1] = self.pencils[k].extended(site, core)

    def flip(self) -> None:
        self.blocks.reverse()
        self.pencils.reverse()


class AMEn:
    """The residual is the sum of ``terms``: first the ``given`` ones, and then those in ``x``."""

    def __init__(self, equations: LinearSystem, guess: Train, max_ranks: Sequence[int], seed: int):
        self.equations, self.pencils = equations, list(equations.pencils)
        self.max_ranks, self.rng = list(max_ranks), np.random.default_rng(seed)
        self.mirrored = False
        self.capped: int | None = None  # a bond that the last sweep would have made wider
        self.discarded = 0.0  # the squared relative norm of what it truncated
        cores, self.log_scale = guess.plain()
        identity: MPO = [IDENTITY] * len(cores)
        given = [(1.0, identity, train) for train in equations.volume]
        given += [] if equations.lift is None else [(-1.0, equations.operator, equations.lift)]
        self.terms = []
        for sign, operator, train in given:
            load, log = rounded(train).plain()
            self.terms.append(ResidualTerm(sign * math.exp(log - self.log_scale), operator, load))
        self.given, self.x = len(self.terms), ResidualTerm(-1.0, equations.operator, cores)
        self.terms += self._in_x(identity)
        self.solution = Environments(self.terms, cores[0])
        self.error = Environments(self.terms, cores[0])

        # The error starts along the guess: a random train is orthogonal to all in high dimension.
        rows = 1
        for k, core in enumerate(cores[:-1]):
            start = core.new_zeros(rows, core.shape[1], 1)
            start[0] = core[0, :, :1]
            direction = self._widened(start, 4)
            for environments, own_core in ((self.solution, core), (self.error, direction)):
                environments.advance(
                    k,
                    own_core,
                    self._pushed(environments, k, range(len(self.terms))),
                    self.pencils[k],
                )
            rows = direction.shape[2]
        self._flip()

    def _in_x(self, identity: MPO) -> list[ResidualTerm]:
        return [self.x]

    def _flip(self) -> None:
        for part in (*self.terms, self.solution, self.error):
            part.flip()  # type: ignore[attr-defined]
        for term in self.terms[self.given :]:
            term.cores = self.x.cores
        self.pencils.reverse()
        self.max_ranks.reverse()
        self.mirrored = not self.mirrored

    def _pushed(self, environments: Environments, k: int, terms: range) -> list[Tensor]:
        return [environments.push(k, term, len(self.pencils[k].values)) for term in terms]

    def _inverse(self, left: Environments, k: int, right: Environments) -> KroneckerInverse:
        pencils = left.pencils[k], self.pencils[k], right.pencils[k + 1]
        return KroneckerInverse(
            pencils, self.equations.floor, self.equations.skew, self.equations.contrast is None
        )

    def _widened(self, core: Tensor, rank: int) -> Tensor:
        """An orthonormal core of the given rank that spans the leading columns of this one."""
        rows, n, _ = core.shape
        vectors = left_singular(core.flatten(0, 1))[0][:, :rank]
        smooth = self.rng.standard_normal((rows, n, rank - vectors.shape[1]))
        noise = core.new_tensor(smooth / np.arange(1, n + 1)[:, None] ** 2).flatten(0, 1)
        return torch.linalg.qr(torch.cat([vectors, noise], 1)).Q.unflatten(0, (rows, n))

    def _solve(
        self, k: int, loads: list[Tensor], tol: float, deadline: Deadline
    ) -> tuple[Tensor, float]:
        """The core that solves its Galerkin equations, and how far the old one was from it."""
        environments, core = self.solution, self.x.cores[k]
        system = LocalSystem(
            environments.blocks[k][-1], self.x.operator[k], environments.blocks[k + 1][-1]
        )
        residual = environments.close(k, loads) - system(core)
        inverse = self._inverse(environments, k, environments)
        if self.equations.contrast is None:
            update, left = inverse(residual), 0.0
        else:
            reduction = max(1e-2 / self.equations.contrast, 1e-9)
            floor = max(tol * reduction, 1e-16) * float(core.norm())
            update, left = system.solve(residual, inverse, reduction, floor, deadline)
        core = core + update
        return core, (float(update.norm()) + left) / (float(core.norm()) or 1.0)

    def _truncated(self, k: int, core: Tensor, tol: float) -> Tensor:
        """The leading left singular vectors of a core.

        A Galerkin solution errs in L2 by the square of what its space lacks in energy, so a rough
        component is kept though it is small.
        """
        vectors, values = left_singular(core.flatten(0, 1))
        sides = (self.solution.pencils[k], self.pencils[k], self.solution.pencils[k + 1])
        left, middle, right = (pencil.stiffness.diagonal().abs() for pencil in sides)
        energy = (left[:, None] + middle).flatten() @ vectors**2 * values**2
        energy += (vectors.T @ core.flatten(0, 1)) ** 2 @ right
        squares = values**2 + 10 * tol * energy * values[0] ** 2 / energy[0].clamp(min=1e-300)
        rank = rank_within(squares, (max(tol, 1e-15) * values.norm()) ** 2)
        if rank > self.max_ranks[k]:
            self.capped = len(self.pencils) - 1 - k if self.mirrored else k + 1
        rank = min(rank, self.max_ranks[k])
        self.discarded += float(squares[rank:].sum() / squares.sum().clamp(min=1e-300))
        return vectors[:, :rank]

    def sweep(self, tol: float, deadline: Deadline) -> float:
        """Solve for each core in turn. Returns the relative size of all the changes."""
        sites = len(self.pencils)
        given = range(self.given)
        applied = range(self.given, len(self.terms))
        tol, changes = tol * self.equations.share / math.sqrt(sites), []
        self.capped, self.discarded = None, 0.0
        for k in range(sites):
            loads = self._pushed(self.solution, k, given)
            core, change = (
                (self.x.cores[k], math.inf)
                if deadline.passed
                else self._solve(k, loads, tol, deadline)
            )
            changes.append(change)
            self.x.cores[k] = core
            if k == sites - 1 or deadline.passed:
                break
            kept = self._truncated(k, core, tol)
            carry = kept.T @ core.flatten(0, 1)
            self.x.cores[k] = (kept @ carry).view(core.shape)

            residual = self.error.close(k, loads + self._pushed(self.solution, k, applied))
            wanted = self._inverse(self.solution, k, self.error)(residual).flatten(0, 1)
            wider, factor = torch.linalg.qr(torch.cat([kept, wanted], 1))
            carry = factor[:, : len(carry)] @ carry
            self.x.cores[k] = wider = wider.unflatten(0, core.shape[:2])
            self.x.cores[k + 1] = torch.tensordot(carry, self.x.cores[k + 1], 1)

            pushed = self._pushed(self.error, k, range(len(self.terms)))
            residual = self.error.close(
                k, pushed[: self.given] + [pushed[j] @ carry for j in applied]
            )
            error = self._inverse(self.error, k, self.error)(residual)
            self.error.advance(
                k, self._widened(error, 3 + kept.shape[1] // 2), pushed, self.pencils[k]
            )
            pushed = loads + self._pushed(self.solution, k, applied)
            self.solution.advance(k, wider, pushed, self.pencils[k])
        self._flip()
        return math.hypot(*changes)

    def train(self) -> Train:
        cores = self.x.cores
        return Train.of(
            [c.transpose(0, 2) for c in cores[::-1]] if self.mirrored else cores, self.log_scale
        )


def _affordable_ranks(equations: LinearSystem) -> list[int]:
    """The ranks within the memory limit. A step holds about a dozen copies of a core for each
    index of the operator's bond, with ranks half as wide again."""
    sizes = [len(pencil.values) for pencil in equations.pencils]
    width = max(core.right for core in equations.operator)
    entries = MAX_BYTES / 8 / max(4 * width, 2 * len(sizes))
    inner = [math.inf, *(math.sqrt(entries / n) / 1.5 for n in sizes[1:-1]), math.inf]
    for end, site in ((0, 1), (-1, -2)) if len(sizes) > 2 else ():  # an end limits its own bond
        inner[site] = max(inner[site], entries / (sizes[site] * sizes[end]) / 1.5)
    return [max(8, int(min(a, b, 10**6))) for a, b in pairwise(inner)][: len(sizes) - 1]


def solve(
    equations: LinearSystem,
    guess: Train,
    tol: float,
    max_ranks: Sequence[int],
    deadline: Deadline,
    seed: int = 0,
    kind: Callable[..., AMEn] = AMEn,
    near: float = 1.0,
) -> Outcome:
    """Sweep until the solution changes by less than ``tol``, relative to its norm.

    The guess must not be zero, and is thought to be ``near`` the solution by that much.
    ``max_ranks`` has one entry for each inner bond.
    """
    affordable = _affordable_ranks(equations)
    limits = list(map(min, max_ranks, affordable))
    sweeper = kind(equations, rounded(guess, max_ranks=limits), limits, seed)
    train, error, strictness, change = guess, math.inf, 1.0, math.inf
    convergence = Convergence()
    for sweep in range(_MAX_SWEEPS):
        # While the changes are large, the ranks need not serve the final accuracy.
        working = max(tol, min(change, near) * 1e-4) * strictness
        before, change = change, sweeper.sweep(working, deadline)
        if deadline.passed:
            return Outcome(train, error, deadline.failure)
        if not math.isfinite(change):
            return Outcome(train, error, Stalled("The discrete equations are singular."))
        # What is left after a change is the sum of all the later ones.
        # What truncation takes and the next sweep gives back is no part of that.
        rate = min(change / before, 0.75) if before else 0.0
        drift = math.sqrt(max(change**2 - 2 * sweeper.discarded, 0.0)) * rate / (1 - rate)
        error, train = max(change, drift, sweeper.discarded**0.5), sweeper.train()
        if error <= tol and (sweep or len(guess.cores) == 1):
            return Outcome(train, error)
        convergence.record(change)
        slow = convergence.stalled(PATIENCE // 2)
        if (bond := sweeper.capped) is not None and (slow or change > before / 2):
            limit = f"max_rank={max_ranks[bond - 1]}. Raise max_rank"
            if affordable[bond - 1] < max_ranks[bond - 1]:
                limit = f"the memory limit at rank {limits[bond - 1]}"
            return Outcome(train, error, AccuracyError(f"Bond {bond} reached {limit}."))
        if slow and change < 1e3 * working and strictness > 0.01 and working > 1e-13:
            # Near a singular operator, each truncation comes back magnified.
            strictness, convergence = strictness / 10, Convergence(change)
        elif convergence.stalled():
            break
    return Outcome(train, error, Stalled("The sweeps stopped converging."))
