"""The general solver: alternating sweeps that adapt the ranks (AMEn).

Beside the solution it keeps a train of low rank that approximates the preconditioned residual,
which is roughly the error. Each step solves for one core, truncates it, and widens its bond by
that error's directions. The preconditioner is the inverse of the operator's separable part, which
stays a Kronecker sum under projection and is inverted exactly there.

A core uses few of its site's functions. So it is held in a Tucker factor, which each step cuts to
the core's leading functions and enriches from the residual. Only that residual is computed in all
the functions.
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
from tnpde.core.linalg.environments import Environments, ResidualTerm, in_basis
from tnpde.core.linalg.kronecker import KroneckerInverse
from tnpde.core.linalg.local import LocalSystem
from tnpde.core.linalg.local_solver import LocalSolver
from tnpde.core.linalg.pencil import Pencil
from tnpde.core.linalg.truncation import beside, count_within, importance, unfolded
from tnpde.core.tensors.mpo import IDENTITY, MPO, SparseCore, projected
from tnpde.core.tensors.rounding import left_singular, orthogonalised
from tnpde.core.tensors.train import Train, on_mode

_SMALL_CORE = 1500  # entries, below which a Tucker factor costs more calls than it saves work
_MAX_SWEEPS = 60
MILD = 30.0  # a contrast below which it is known well, and the local solves keep no digits to spare
_TAIL = 1.5  # all that truncation costs, over the part that a widened bond has shown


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
    products: Sequence[
        tuple[MPO, Train]
    ] = ()  # further parts of the right side, not multiplied out
    long_waves: bool = False  # whether terms of lower order may outweigh the diffusion on those
    impatient: bool = False  # whether to raise ``TooSlow`` if a local solve takes long


class Outcome(NamedTuple):
    """The solution, its relative algebraic error, and what stopped the sweeps short, if any."""

    train: Train
    error: float
    failure: AccuracyError | None = None


class Site(NamedTuple):
    """What one step works with, in the site's Tucker factor: the operators of the terms in ``x``,
    the given terms as carried from the left, and the residual if it is known."""

    core: Tensor
    pencil: Pencil
    operators: list[SparseCore]
    loads: list[Tensor]
    residual: Tensor | None = None


class AMEn:
    """The residual is the sum of ``terms``: first the ``given`` ones, and then those in ``x``. The
    cores of ``x`` are in the ``factors``, where None stands for all of a site's functions."""

    fewest = 8  # functions of a site, for which a Tucker factor may pay

    def __init__(self, equations: LinearSystem, guess: Train, max_ranks: Sequence[int], seed: int):
        self.equations, self.pencils = equations, list(equations.pencils)
        self.max_ranks, self.rng = list(max_ranks), np.random.default_rng(seed)
        self.mirrored, self._local = False, LocalSolver(equations.long_waves, equations.impatient)
        self.capped: int | None = None  # a bond that the last sweep would have made wider
        self.discarded = 0.0  # the squared relative norm of what it truncated
        cores, self.log_scale = guess.plain()
        self.factors: list[Tensor | None] = [None] * len(cores)
        identity: MPO = [IDENTITY] * len(cores)
        given = [(1.0, identity, train) for train in equations.volume]
        given += [] if equations.lift is None else [(-1.0, equations.operator, equations.lift)]
        given += [(1.0, operator, train) for operator, train in equations.products]
        self.terms = []
        for sign, operator, train in given:
            load, log = orthogonalised(train).plain()
            self.terms.append(ResidualTerm(sign * math.exp(log - self.log_scale), operator, load))
        self.given, self.x = len(self.terms), ResidualTerm(-1.0, equations.operator, cores)
        self.terms += self._in_x(identity)
        self.solution = Environments(self.terms, cores[0])
        self.error = Environments(self.terms, cores[0])

        # The error starts along the guess: a random train is orthogonal to all in high dimension.
        rows, terms = 1, range(len(self.terms))
        for k, core in enumerate(cores[:-1]):
            start = core.new_zeros(rows, core.shape[1], 1)
            start[0] = core[0, :, :1]
            direction = self._widened(start, 4 + core.shape[2] // 4)
            for environments, tests in ((self.solution, core), (self.error, direction)):
                carried = environments.carried(k, terms, core.shape[1])
                environments.advance(k, tests, carried, self.pencils[k])
            rows = direction.shape[2]
        self._flip()

    def _in_x(self, identity: MPO) -> list[ResidualTerm]:
        return [self.x]

    @property
    def contrast(self) -> float:
        """By how much a preconditioned residual may understate an error."""
        return self.equations.contrast or 1.0

    def _flip(self) -> None:
        for part in (*self.terms, self.solution, self.error):
            part.flip()  # type: ignore[attr-defined]
        for term in self.terms[self.given :]:
            term.cores = self.x.cores
        for column in (self.pencils, self.factors, self.max_ranks):
            column.reverse()
        self.mirrored = not self.mirrored

    def _inverse(
        self, left: Environments, k: int, site: Pencil, right: Environments
    ) -> KroneckerInverse:
        pencils = left.pencils[k], site, right.pencils[k + 1]
        return KroneckerInverse(
            pencils, self.equations.floor, self.equations.skew, self.equations.contrast is None
        )

    def _widened(self, core: Tensor, rank: int) -> Tensor:
        """An orthonormal core of the given rank that spans the leading columns of this one."""
        rows, n, _ = core.shape
        vectors = left_singular(core.flatten(0, 1))[0][:, :rank]
        if vectors.shape[1] < min(rank, rows * n):
            smooth = self.rng.standard_normal((rows, n, rank - vectors.shape[1]))
            noise = core.new_tensor(smooth / np.arange(1, n + 1)[:, None] ** 2).flatten(0, 1)
            vectors = torch.linalg.qr(torch.cat([vectors, noise], 1)).Q
        return vectors.reshape(rows, n, -1)

    def _carried(
        self, left: Environments, k: int, operators: Sequence[SparseCore], core: Tensor
    ) -> list[Tensor]:
        """The terms in ``x``, with this core."""
        blocks = zip(operators, left.blocks[k][self.given :], strict=True)
        return [operator.carried(block, core, core.shape[1]) for operator, block in blocks]

    def _site(self, k: int, tol: float) -> Site:
        core, pencil, factor = self.x.cores[k], self.pencils[k], self.factors[k]
        operators = [term.operator[k] for term in self.terms[self.given :]]
        (r, _, s), n, residual = core.shape, len(pencil.values), None
        loads = self.solution.carried(k, range(self.given), n)
        if r * s >= n >= self.fewest and r * n * s >= _SMALL_CORE:
            factor, core, residual = self._refactored(k, operators, loads, tol)
            operators = [projected(operator, factor, factor) for operator in operators]
            loads, pencil = [in_basis(factor, load) for load in loads], pencil.projected(factor)
        else:
            factor, core = None, on_mode(factor, core).contiguous()
        self.factors[k], self.x.cores[k] = factor, core
        identity = torch.diag(core.new_ones(core.shape[1]))
        operators = [operator.laid_out(identity, r * s) for operator in operators]
        return Site(core, pencil, operators, loads, residual)

    def _site_weights(
        self, k: int, leading: Tensor, tol: float
    ) -> Callable[[Tensor, Tensor], np.ndarray]:
        """The squared errors of leaving out functions of a site, from their sizes and columns."""
        energies, (left, right) = self.pencils[k].energies, self.solution.pencils[k : k + 2]
        least = float(energies @ leading**2 + left.energies.min() + right.energies.min())
        return lambda values, vectors: importance(values, energies @ vectors**2, tol, least)

    def _bond_weights(
        self, k: int, site: Pencil, vectors: Tensor, values: Tensor, carry: Tensor, tol: float
    ) -> np.ndarray:
        """The squared errors of leaving out the singular directions of the bond after a core."""
        left, right = (pencil.energies for pencil in self.solution.pencils[k : k + 2])
        energies = (left[:, None] + site.energies).flatten() @ vectors**2
        energies += carry**2 @ right / (values**2 + 1e-30 * values[0] ** 2 + 1e-300)
        return importance(values, energies, tol)

    def _slack(self, budget: float) -> float:
        """The norm of a part of a core whose loss would use up a budget."""
        return math.sqrt(budget)

    def _refactored(
        self, k: int, operators: Sequence[SparseCore], loads: list[Tensor], tol: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A new Tucker factor for a site, and the core and the residual in it."""
        core, pencil, old = self.x.cores[k], self.pencils[k], self.factors[k]
        vectors, values = left_singular(unfolded(core))
        factor = vectors if old is None else old @ vectors
        weigh = self._site_weights(k, factor[:, :1], tol)
        squares = weigh(values, factor)
        budget = max(tol / 2, 1e-15) ** 2 * (total := squares.sum() + 1e-300)
        size = max(1, count_within(squares, budget))
        factor, core = factor[:, :size], in_basis(vectors[:, :size], core)

        def corrected(side: Environments, loads: list[Tensor]) -> tuple[Tensor, Tensor]:
            blocks = zip(operators, side.blocks[k][self.given :], strict=True)
            carried = [operator.carried(block, core, n, factor) for operator, block in blocks]
            residual = side.closed(k, loads + carried)
            return residual, unfolded(self._inverse(side, k, pencil, side)(residual))

        n, operators = len(factor), [projected(operator, None, factor) for operator in operators]
        residual, step = corrected(self.solution, loads)
        error = corrected(self.error, self.error.carried(k, range(self.given), n))[1]
        # A term that the solution lacks altogether shows only in the error's own environments.
        boost = (4 * budget**0.5 / error.norm().clamp(min=1e-150)).clamp(min=1.0)
        vectors, values, clear = beside(factor, torch.cat([step, boost * error], 1))
        missed = weigh(values, vectors)
        more = count_within(missed, budget / self.contrast**2) + 1
        more = min(more, len(clear))
        self.discarded += missed[more:].sum() / total
        factor = torch.cat([factor, vectors[:, :more]], 1)
        return factor, torch.nn.functional.pad(core, (0, 0, 0, more)), in_basis(factor, residual)

    def _system(self, k: int, site: Site) -> LocalSystem:
        left, right = (blocks[-1].transpose(0, 1) for blocks in self.solution.blocks[k : k + 2])
        return LocalSystem(left, site.operators[-1], right)

    def _solve(self, k: int, site: Site, tol: float, deadline: Deadline) -> tuple[Tensor, float]:
        """The core that solves its Galerkin equations, and how far the old one was from it."""
        system, core, residual = self._system(k, site), site.core, site.residual
        if residual is None:
            residual = self.solution.closed(k, site.loads) - system(core)
        inverse = self._inverse(self.solution, k, site.pencil, self.solution)
        if self.equations.contrast is None:
            update, left = inverse(residual), 0.0
        else:
            reduction, share = (0.05, 0.3) if self.contrast < MILD else (0.01, 0.01)
            reduction = max(reduction / self.contrast, 1e-9)
            floor = max(share * tol / self.contrast, 1e-16) * float(core.norm())
            place = len(self.pencils) - 1 - k if self.mirrored else k
            aims = reduction, floor, deadline
            update, left = self._local.solve(place, system, inverse, residual, *aims)
        core = core + update
        step, size = torch.stack([update.norm(), core.norm()]).tolist()
        return core, (step + left) / (size or 1.0)

    def _truncated(
        self, k: int, core: Tensor, site: Pencil, tol: float
    ) -> tuple[Tensor, Tensor, float]:
        """The leading left singular vectors of a core, its components along them, and the norm
        that it could lose."""
        vectors, values = left_singular(matrix := core.flatten(0, 1))
        carry = vectors.T @ matrix
        squares = self._bond_weights(k, site, vectors, values, carry, tol)
        budget = max(tol, 1e-15) ** 2 * (total := squares.sum() + 1e-300)
        rank = max(1, count_within(squares, budget))
        if rank > self.max_ranks[k]:
            self.capped = len(self.pencils) - 1 - k if self.mirrored else k + 1
        rank = min(rank, self.max_ranks[k])
        self.discarded += squares[rank:].sum() / total
        return vectors[:, :rank], carry[:rank], self._slack(budget)

    def _advance(self, k: int, site: Site, core: Tensor, tol: float) -> None:
        """Truncate the bond after a solved core, widen it for the error, and move on."""
        solution, error, shape = self.solution, self.error, (*core.shape[:2], -1)
        kept, carry, slack = self._truncated(k, core, site.pencil, tol)
        carried = self._carried(solution, k, site.operators, kept.reshape(shape))
        residual = error.closed(k, site.loads + carried, carry)
        wanted = self._inverse(solution, k, site.pencil, error)(residual)
        (vectors, _, sizes), rank = beside(kept, wanted.flatten(0, 1)), kept.shape[1]
        # The directions that matter, and a few that show what the next truncation costs.
        more = count_within(sizes**2, (0.3 * slack / self.contrast) ** 2)
        if added := min(more + 1 + rank // 10, len(sizes)):
            new = self._carried(solution, k, site.operators, vectors[:, :added].reshape(shape))
            carried = [torch.cat(pair, 3) for pair in zip(carried, new, strict=True)]
            kept = torch.cat([kept, vectors[:, :added]], 1)
            carry = torch.nn.functional.pad(carry, (0, 0, 0, added))
        self.x.cores[k] = core = kept.reshape(shape)
        following = self.x.cores[k + 1]
        self.x.cores[k + 1] = (carry @ following.flatten(1)).view(-1, *following.shape[1:])
        solution.advance(k, core, site.loads + carried, site.pencil)

        loads = error.carried(k, range(self.given), len(self.pencils[k].values))
        carried = [in_basis(self.factors[k], load) for load in loads]
        carried += self._carried(error, k, site.operators, core)
        direction = self._inverse(error, k, site.pencil, error)(error.closed(k, carried, carry))
        # The error's rank doubles for as long as all its directions matter.
        width = min(4 + rank // 8 + 2 * more, 4 + rank // 2)
        error.advance(k, self._widened(direction, width), carried, site.pencil)

    def sweep(self, tol: float, deadline: Deadline) -> float:
        """Solve for each core in turn. Returns the relative size of all the changes."""
        sites = len(self.pencils)
        tol, changes = tol * self.equations.share / math.sqrt(sites), []
        self.capped, self.discarded = None, 0.0
        for k in range(sites):
            if deadline.passed:
                return math.inf
            site = self._site(k, tol)
            self.x.cores[k], change = self._solve(k, site, tol, deadline)
            changes.append(change)
            if not math.isfinite(change):
                return math.inf
            if k < sites - 1:
                self._advance(k, site, self.x.cores[k], tol)
        self._flip()
        return math.hypot(*changes)

    def train(self) -> Train:
        cores = list(map(on_mode, self.factors, self.x.cores))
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
    trust: bool = False,
    enough: float = 0.0,
) -> Outcome:
    """Sweep until the solution changes by less than ``tol``, relative to its norm.

    The guess must not be zero, and is thought to be ``near`` the solution by that much.
    If it has converged in like equations, one may ``trust`` a single sweep that changes it little.
    An error above ``tol`` may be ``enough`` to stop, though ``tol`` still sets the ranks.
    ``max_ranks`` has one entry for each inner bond.
    """
    affordable = _affordable_ranks(equations)
    limits = list(map(min, max_ranks, affordable))
    sweeper = kind(equations, orthogonalised(guess, limits), limits, seed)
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
        # The first changes may be a quick transient that hides a slow drift.
        later = max(rate / (1 - rate), 1 / min(sweep, 2)) if sweep else max(sweeper.contrast, 2)
        drift = math.sqrt(max(change**2 - 2 * sweeper.discarded, 0.0)) * later
        error, train = math.hypot(drift, _TAIL * sweeper.discarded**0.5), sweeper.train()
        shown = sweep or (trust and sweeper.contrast < MILD) or len(guess.cores) == 1
        if shown and error <= max(tol, enough):
            return Outcome(train, error)
        convergence.record(change)
        slow = convergence.stalled(PATIENCE // 2)
        if (bond := sweeper.capped) is not None and (slow or change > before / 2):
            limit = f"max_rank={max_ranks[bond - 1]}. Raise max_rank"
            if affordable[bond - 1] < max_ranks[bond - 1]:
                limit = f"the memory limit at rank {limits[bond - 1]}"
            return Outcome(train, error, AccuracyError(f"Bond {bond} reached {limit}."))
        stricter = strictness > 0.01 and working > 1e-13
        if stricter and slow and change < 1e3 * working:
            # Near a singular operator, each truncation comes back magnified.
            strictness, convergence = strictness / 10, Convergence(change)
        elif stricter and equations.long_waves and 0.7 * before < change < 5 * working:
            strictness /= 3  # under a strong drift it always does, by a little
        elif convergence.stalled():
            break
    return Outcome(train, error, Stalled("The sweeps stopped converging."))
