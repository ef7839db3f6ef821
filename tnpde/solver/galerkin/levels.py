"""Solving in a space and in a richer one. Their difference is the error estimate."""

import math
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from tnpde.core.functions.function import Function
from tnpde.core.functions.separated import Separated
from tnpde.core.kernels import semigroup
from tnpde.core.kernels.semigroup import Flow, Times
from tnpde.core.limits import MAX_BYTES, Deadline
from tnpde.core.spaces import legendre
from tnpde.core.spaces.basis import Basis
from tnpde.core.tensors.difference import perturbation
from tnpde.core.tensors.pencils import Pencil
from tnpde.core.tensors.plans import shared
from tnpde.core.tensors.rounding import distance, log_norm, rounded, term_norms
from tnpde.core.tensors.train import Train, on_mode
from tnpde.solver.galerkin.general import STRONG_ADVECTION, first_guess, solve_system
from tnpde.solver.galerkin.system import Load, System

_MAX_DENSITY = 16  # times an octave; advection that needs more goes to the general solver


class Comparison(NamedTuple):
    """The richer solution; its relative distance from the other; and its algebraic error."""

    train: Train
    log_norm: float
    gap: float
    algebraic: float
    obstacle: str | None = None


class Levels:
    """Two systems, of which the second contains the first."""

    def __init__(self, coarse: System, fine: System) -> None:
        self.coarse, self.fine = coarse, fine
        self.density = 2

    @cached_property
    def _embeddings(self) -> list[Tensor]:
        def embedding(coarse: Basis, fine: Basis) -> Tensor:
            matrix = legendre.transfer(*coarse.partitions, *fine.partitions, fine.matrix)
            return fine.coefficients.T @ on_mode(matrix, coarse.coefficients)

        return shared(embedding, self.coarse.bases, self.fine.bases)

    @cached_property
    def _free_embeddings(self) -> list[Tensor]:
        def free(matrix: Tensor, coarse: Basis, fine: Basis) -> Tensor:
            return matrix[: fine.free, : coarse.free].contiguous()

        return shared(free, self._embeddings, self.coarse.bases, self.fine.bases)

    def by_sums(self, load: Load, tol: float) -> Comparison | None:
        """By exponential sums; or None where they do not apply, or would cost more."""
        form, spectrum = self.fine.form, self.fine.spectrum
        if not form.separable or load.lift is not None or not spectrum.decay:
            return None
        if form.box.dim <= 3 and spectrum.skewness > STRONG_ADVECTION:
            return None  # a moving front takes many times, and here the sweeps are short
        right = Train.stack(load.volume)
        distinct = {
            (id(c), id(p)): c.numel() for c, p in zip(right.cores, self.fine.pencils, strict=True)
        }
        while self.density <= _MAX_DENSITY:
            density = semigroup.density_for(tol / 50) if form.symmetric else self.density
            times = spectrum.times(tol / 50, density)
            terms, rank = len(times.values) * right.terms, max(right.ranks)
            if (
                8 * len(times.values) * sum(distinct.values()) > MAX_BYTES / 2
                or terms * rank**2 > 1500
            ):
                return None
            result = self._summed(right, times, tol)
            if form.symmetric:
                return result
            # Off the real axis the rule has no bound, so a denser and longer one checks it.
            longer = range(2 * times.steps.start, 2 * times.steps.stop + 2 * self.density)
            check = self._flowed(right, Times(2 * self.density, longer))[0]
            check = self.fine.padded(check.selected(_significant(check, tol)[0]))
            allowed = max(tol / 4, result.gap / 10)
            if (error := distance(result.train, check, floor=allowed / 2)) < allowed:
                return result._replace(algebraic=error)
            self.density *= 2
        return None

    def _flowed(self, right: Train, times: Times) -> tuple[Train, list[Flow]]:
        symmetric = self.fine.form.symmetric
        flows = shared(
            lambda pencil, core: semigroup.flowed(pencil, times, core, symmetric),
            self.fine.pencils,
            right.cores,
        )
        return semigroup.integrated(flows, times, right), flows

    def _summed(self, right: Train, times: Times, tol: float) -> Comparison:
        whole, flows = self._flowed(right, times)
        keep, log_dropped = _significant(whole, tol)
        fine = whole.selected(keep)

        def step(pencil: Pencil, core: Tensor, embedding: Tensor, flow: Flow) -> Tensor:
            restricted = on_mode(embedding.T, core)
            cores, logs = semigroup.flowed(pencil, times, restricted, self.fine.form.symmetric)
            ratio = (logs - flow[1])[keep].clamp(-100, 100).exp()
            return on_mode(embedding, cores[keep]) * ratio[:, None, None, None] - flow[0][keep]

        steps = shared(step, self.coarse.pencils, right.cores, self._free_embeddings, flows)
        size, change = perturbation(fine, steps)
        if size < float(fine.log_weights.max()) - 4:
            size = log_norm(fine)
        gap, dropped = (math.exp(min(50.0, log - size)) for log in (change, log_dropped))
        return Comparison(self.fine.padded(fine), size, gap, tol / 50 + dropped)

    def by_sweeps(
        self,
        source: Separated,
        load: Load,
        start: Function | None,
        tol: float,
        max_rank: int,
        deadline: Deadline,
    ) -> Comparison:
        """By the alternating solver, to the algebraic tolerance ``tol`` and then a third of it."""
        coarse_load = self.coarse.load(source)
        guess = (
            first_guess(self.coarse, coarse_load)
            if start is None
            else self.coarse.guess(start.compact)
        )
        coarse = solve_system(self.coarse, coarse_load, guess, tol, max_rank, deadline)
        embedded = coarse.train.mapped(self._embeddings)
        if coarse.obstacle:
            return Comparison(
                embedded, log_norm(embedded), coarse.error, coarse.error, coarse.obstacle
            )
        guess = self.fine.guess(self.coarse.function(coarse.train).separated)
        fine = solve_system(self.fine, load, guess, tol / 3, max_rank, deadline)
        error = min(fine.error, 1.0) + 1e-14
        train = rounded(fine.train, min(error, tol) / 4)
        error *= 1.25
        return Comparison(train, log_norm(train), distance(embedded, train), error, fine.obstacle)


def _significant(train: Train, tol: float) -> tuple[Tensor, float]:
    """The terms that matter at ``tol``, and the log of the summed norms of the others."""
    sizes = term_norms(train) + train.log_weights
    keep = sizes >= sizes.max() + math.log(tol / 300)
    return keep.nonzero()[:, 0], float(sizes[~keep].logsumexp(0))
