"""Solving in a space and in a richer one. Their difference is the error estimate."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from tnpde.core.context import Context
from tnpde.core.functions.function import Function
from tnpde.core.functions.separated import Separated
from tnpde.core.limits import MAX_BYTES, AccuracyError
from tnpde.core.linalg import exponential_sums
from tnpde.core.linalg.amen import MILD
from tnpde.core.linalg.exponential_sums import Flow, TimeRule
from tnpde.core.linalg.pencil import Pencil
from tnpde.core.spaces import legendre
from tnpde.core.spaces.basis import Basis
from tnpde.core.spaces.features import Combination
from tnpde.core.tensors.difference import perturbation
from tnpde.core.tensors.norms import distance, log_norm, term_norms
from tnpde.core.tensors.plans import shared, together
from tnpde.core.tensors.rounding import rounded
from tnpde.core.tensors.train import Train, on_mode
from tnpde.solver.discretisation.tensor.sweeps import (
    STRONG_ADVECTION,
    equations,
    first_guess,
    solve_system,
)
from tnpde.solver.discretisation.tensor.system import Load, System

_MAX_DENSITY = 16  # times an octave; advection that needs more goes to the general solver


class Comparison(NamedTuple):
    """The richer solution; its relative distance from the other; and its algebraic error.
    Sweeps give the ``coarse`` solution too. The other methods can compute it again, in the richer
    one's features, and a direct solve also has the richer one ``untruncated``, and the
    ``contrast`` of the diffusion as the solution feels it."""

    function: Function
    log_norm: float
    difference: float
    algebraic: float
    failure: AccuracyError | None = None
    coarse: Function | None = None
    summed_coarse: Callable[[], Train] | None = None
    untruncated: Callable[[], Function] | None = None
    contrast: float = 1.0


@dataclass
class Tuning:
    """What one solve tells the next: an exponential sum's ``‖u‖ / ‖g‖`` and the times an octave
    that it took, and the condition that sweeps must allow for."""

    gain: float = math.inf
    density: int = 2
    condition: float = 1.0


class _Axis:
    """One axis's free functions in both spaces. If ``turned``, they are made the operator's
    eigenfunctions, once, so that the flow of each source is a product with a table."""

    def __init__(
        self, features: Combination, embedding: Tensor, coarse: Pencil, fine: Pencil, turned: bool
    ):
        embedding = embedding[: features.size, : len(coarse.values)]
        self.rotation = fine.vectors.T if turned and fine.vectors is not None else None
        if turned:
            embedding = embedding if coarse.vectors is None else embedding @ coarse.vectors
            embedding = on_mode(self.rotation, embedding).contiguous()
            features = Combination(features.inner, on_mode(self.rotation, features.matrix.T).T)
            coarse, fine = coarse.diagonalised(), fine.diagonalised()
        self.embedding, self.coarse, self.fine, self.features = embedding, coarse, fine, features


class Levels:
    """Two systems, of which the second contains the first."""

    def __init__(self, coarse: System, fine: System, tuning: Tuning) -> None:
        self.coarse, self.fine, self.form, self.tuning = coarse, fine, fine.form, tuning

    @cached_property
    def embeddings(self) -> list[Tensor]:
        def embedding(coarse: Basis, fine: Basis) -> Tensor:
            matrix = legendre.transfer(coarse.partitions[0], fine.partitions[0], fine.matrix)
            return fine.coefficients.T @ on_mode(matrix, coarse.coefficients)

        return shared(embedding, self.coarse.bases, self.fine.bases)

    @cached_property
    def _axes(self) -> list[_Axis]:
        # Turning takes matrices for each axis, which many different ones cannot afford.
        build = partial(_Axis, turned=self.form.symmetric and len(set(self.fine.pencils)) <= 24)
        free = shared(
            lambda basis: Combination(basis.inner, basis.matrix[:, : basis.free]), self.fine.bases
        )
        return shared(build, free, self.embeddings, self.coarse.pencils, self.fine.pencils)

    def rotated(self, load: Train) -> Train:
        """A load on the free functions, as ``summed`` takes it."""
        return load.mapped([axis.rotation for axis in self._axes])

    def unrotated(self, train: Train) -> Train:
        """What ``summed`` gives, over all the basis functions."""
        back = shared(lambda axis: None if axis.rotation is None else axis.rotation.T, self._axes)
        return self.fine.padded(train.mapped(back))

    def by_sums(self, load: Load, tol: float, max_rank: int | None) -> Comparison | None:
        """By exponential sums; or None where they do not apply, or would cost more."""
        form, spectrum = self.form, self.fine.spectrum
        if not form.separable or load.lift is not None or not spectrum.decay:
            return None
        if form.constant_null_space and form.box.random:
            return None  # the source must be compatible for each parameter, which sweeps check
        if form.box.dim <= 3 and spectrum.skewness > STRONG_ADVECTION:
            return None  # a moving front takes many times, and here the sweeps are short
        right = self.rotated(Train.stack(load.volume))
        result = (self._by_real_sums if form.symmetric else self._by_checked_sums)(right, tol)
        if result is None or result.function.train.terms * max(right.ranks) > (
            max_rank or math.inf
        ):
            return None
        return result

    def _by_real_sums(self, right: Train, tol: float) -> Comparison | None:
        """On a real spectrum, the rule's error is known. How small it must be depends on the
        size of the solution, which is guessed from the last one and then checked."""
        spectrum = self.fine.spectrum
        log_load = float((term_norms(right) + right.log_weights).logsumexp(0))
        for _ in range(4):
            gain = min(self.tuning.gain, 0.1 / spectrum.lowest)
            times = TimeRule.within(max(tol / 50 * gain, 1e-17 / spectrum.lowest), spectrum.lowest)
            if (result := self.summed(right, times, tol)) is None:
                return None
            self.tuning.gain = math.exp(max(result.log_norm - log_load, -600)) / 4
            error = times.error(spectrum.lowest, spectrum.highest) / (4 * self.tuning.gain)
            if error < tol / 10 or self.tuning.gain > gain / 2:
                return result._replace(algebraic=result.algebraic + error)
        return None

    def _by_checked_sums(self, right: Train, tol: float) -> Comparison | None:
        """Off the real axis the rule has no bound, so a denser and longer one checks it."""
        while (density := self.tuning.density) <= _MAX_DENSITY:
            times = self.fine.spectrum.times(tol / 50, density)
            if (result := self.summed(right, times, tol)) is None:
                return None
            longer = TimeRule.between(times.values[1] / 2, 2 * times.values[-1], 2 * density)
            check = self._flowed(right, longer)[0]
            check = check.selected(_significant(check, tol)[0])
            allowed = max(tol / 4, result.difference / 10)
            if (error := distance(result.function.train, check, floor=allowed / 2)) < allowed:
                return result._replace(algebraic=result.algebraic + error)
            self.tuning.density *= 2
        return None

    def _flowed(self, right: Train, times: TimeRule) -> tuple[Train, list[Flow]]:
        def flow(axis: _Axis, cores: Tensor) -> Flow:
            return exponential_sums.flowed(axis.fine, times, cores, self.form.symmetric)

        flows = together(flow, self._axes, right.cores)
        return exponential_sums.integrated(flows, times, right), flows

    def summed(self, right: Train, times: TimeRule, tol: float) -> Comparison | None:
        """``Σ w exp(-t L) right`` on both levels, or None if it would be too large."""
        distinct = {(id(c), id(a)): c.numel() for c, a in zip(right.cores, self._axes, strict=True)}
        count, width = len(times.values), right.terms * max(right.ranks) ** 2
        if 8 * count * sum(distinct.values()) > MAX_BYTES / 2 or count * width > 1500:
            return None
        whole, flows = self._flowed(right, times)
        keep, log_dropped = _significant(whole, tol)
        fine = whole if len(keep) == whole.terms else whole.selected(keep)

        def coarse(axis: _Axis, cores: Tensor, scales: Tensor) -> tuple[Tensor]:
            """The coarse terms, in the fine space and at the scales of the fine ones."""
            restricted = on_mode(axis.embedding.T, cores)
            cores, logs = exponential_sums.flowed(
                axis.coarse, times, restricted, self.form.symmetric
            )
            ratios = (logs - scales)[:, keep].clamp(-100, 100).exp()
            return (on_mode(axis.embedding, cores[:, keep] * ratios[:, :, None, None, None]),)

        def others(flows: list[Flow]) -> list[Tensor]:
            rows = together(coarse, self._axes, right.cores, [scales for _, scales in flows])
            return shared(lambda row: row[0], rows)

        def again() -> Train:
            return Train(tuple(others(self._flowed(right, times)[1])), fine.log_weights)

        size, change = perturbation(fine, shared(torch.sub, others(flows), fine.cores))
        if size < float(fine.log_weights.max()) - 4:
            size = log_norm(fine)
        difference, dropped = (math.exp(min(50.0, log - size)) for log in (change, log_dropped))
        function = Function(self.form.box, [axis.features for axis in self._axes], fine)
        return Comparison(function, size, difference, dropped, summed_coarse=again)

    def allow_for(self, gain: float) -> bool:
        """Note the norm of the inverse. Returns whether sweeps have stopped too early for it."""
        assumed = equations(self.fine, Load([], None), self.tuning.condition).contrast
        condition = gain * self.fine.spectrum.scale
        if early := assumed is not None and condition > assumed * (3 if assumed < MILD else 30):
            self.tuning.condition = condition
        return early

    def by_sweeps(
        self,
        source: Separated,
        load: Load,
        start: Function | None,
        tol: float,
        context: Context,
        shortfall: Callable[[Function, float], float] = lambda function, error: 0.0,
    ) -> Comparison:
        """By the alternating solver, to the algebraic tolerance ``tol``. The coarse level starts
        from the fine one's solution. It is spared if that shows a ``shortfall`` of the coarse
        space, and the equations are so mild that the levels would differ by about as much."""
        near, condition = min((start and start.error_estimate) or 1.0, 1.0), self.tuning.condition
        guess = (
            first_guess(self.fine, load)
            if start is None
            else self.fine.guess(start.separated.single)
        )
        # A shorter step of time is easier on a drift, but hardly on a high contrast.
        short = bool(self.fine.layout.dissipation.rates) and self.form.contrast < MILD**2
        fine = solve_system(self.fine, load, guess, tol, context, near, condition, impatient=short)
        error = min(fine.error, 1.0) + 1e-14
        train = rounded(fine.train, min(error, tol) / 4)
        richer = self.fine.function(train)
        result = Comparison(richer, log_norm(train), 0.0, 1.1 * error, fine.failure, richer)
        linear = equations(self.fine, load, condition)
        if (
            not (fine.failure or linear.skew)
            and (linear.contrast or 1) < MILD
            and (missed := shortfall(richer, error))
        ):
            return result._replace(difference=missed)
        guess = self.coarse.guess(richer.separated)
        coarse = solve_system(
            self.coarse, self.coarse.load(source), guess, tol, context, 0.0, condition, True
        )
        embedded = coarse.train.mapped(self.embeddings)
        # The sweeps' own error is in that distance too, and is counted apart.
        apart = distance(embedded, train)
        difference = math.sqrt(max(apart**2 - error**2, apart**2 / 2))
        if coarse.failure:  # then only an earlier comparison bounds the error of the space
            difference = max(difference, error, start.error_estimate if start else 1.0)
        failure = fine.failure or coarse.failure
        return result._replace(
            difference=difference, failure=failure, coarse=self.fine.function(embedded)
        )


def _significant(train: Train, tol: float) -> tuple[Tensor, float]:
    """The terms that matter at ``tol``, and the log of the summed norms of the others."""
    sizes = term_norms(train) + train.log_weights
    keep = sizes >= sizes.max() + math.log(tol / 300)
    return keep.nonzero()[:, 0], float(sizes[~keep].logsumexp(0))
