"""The lowest eigenpairs of a symmetric operator on a box, to a tolerance."""

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnpde.core.functions.function import Function
from tnpde.core.limits import MIN_TOLERANCE, AccuracyError
from tnpde.core.tensors.norms import distance, log_norm
from tnpde.core.tensors.operators import between
from tnpde.core.tensors.pencils import Pencil
from tnpde.core.tensors.plans import shared
from tnpde.core.tensors.rounding import rounded, rounded_sum
from tnpde.core.tensors.train import Train, inner
from tnpde.solver.extended.settings import Settings
from tnpde.solver.extended.sweeps import EigenSweeper
from tnpde.solver.galerkin import alternating
from tnpde.solver.galerkin.adaptive import SAFETY, STALLED, Stopped, check_size
from tnpde.solver.galerkin.levels import Levels
from tnpde.solver.galerkin.system import System
from tnpde.solver.problems.pde import PDE

_GUARD = 4e-2  # the tolerance of the vector that only shows where the next eigenvalue is
_MAX_EXTRA = 4


class Pairs(NamedTuple):
    """Rising eigenvalues, their vectors of norm one, and a relative error of those."""

    values: np.ndarray
    vectors: list[Train]
    error: float = 0.0
    obstacle: str | None = None


def _sorted(pencil: Pencil) -> tuple[np.ndarray, Tensor]:
    values, order = pencil.values.sort()
    vectors = torch.diag(torch.ones_like(values)) if pencil.vectors is None else pencil.vectors
    return values.cpu().numpy(), vectors[:, order] / vectors[:, order].norm(dim=0)


def _lowest_sums(values: Sequence[np.ndarray]) -> Iterator[tuple[float, dict[int, int]]]:
    """The sums of one value from each list, rising; each with its indices that are not zero."""
    queue: list[tuple[float, tuple[int, ...]]] = [(sum(own[0] for own in values), ())]
    while queue:
        total, raised = heapq.heappop(queue)
        indices = {axis: raised.count(axis) for axis in raised}
        yield total, indices
        for axis in range(max(raised, default=0), len(values)):
            if (index := indices.get(axis, 0) + 1) < len(values[axis]):
                rise = values[axis][index] - values[axis][index - 1]
                heapq.heappush(queue, (total + rise, (*raised, axis)))


def products(system: System, count: int) -> tuple[Pairs, list[dict[int, int]]]:
    """The lowest eigenpairs of the separable part, and each one's excited axes."""
    values, vectors = zip(*shared(_sorted, system.pencils), strict=True)
    sums, indices = zip(*islice(_lowest_sums(values), count), strict=True)
    ground = shared(lambda own: own[None, :, :1], vectors)
    trains = [
        Train.of(
            [
                vectors[k][None, :, own[k], None] if k in own else core
                for k, core in enumerate(ground)
            ]
        )
        for own in indices
    ]
    return Pairs(np.array(sums), trains), list(indices)


def _by_products(levels: Levels, count: int, tol: float) -> Pairs:
    """A separable operator's pairs. Their error is the sum in squares of the axes' errors."""
    pairs, indices = products(levels.fine, count)

    def errors(embedding: Tensor, coarse: Pencil, fine: Pencil) -> np.ndarray:
        (_, rough), (values, exact) = _sorted(coarse), _sorted(fine)
        rough, result = embedding[: len(exact), : len(rough)] @ rough, np.ones(len(values))
        for k in range(min(count, rough.shape[1])):
            same = np.flatnonzero(
                abs(values - values[k])[: rough.shape[1]] <= tol * np.ptp(values[: k + 3])
            )
            span = rough[:, same.tolist()]
            result[k] = float((exact[:, k] - span @ (exact[:, k] @ span)).norm())
        return result

    each = shared(errors, levels.embeddings, levels.coarse.pencils, levels.fine.pencils)
    gap = max(math.hypot(*(row[own.get(k, 0)] for k, row in enumerate(each))) for own in indices)
    return pairs._replace(error=SAFETY * gap + 1e-15 * len(each) ** 0.5)


def _dot(a: Train, b: Train) -> float:
    mantissa, log = inner(a, b)
    return float(mantissa * log.exp())


def combined(weights: np.ndarray, vectors: Sequence[Train], tol: float) -> Train:
    large = (
        v.scaled(w)
        for w, v in zip(weights.tolist(), vectors, strict=True)
        if abs(w) > tol / len(vectors) * abs(weights).max()
    )
    return rounded_sum(list(large), tol)


class _Deflation:
    """Eigenvectors one after another, each in the complement of those before."""

    def __init__(self, count: int, settings: Settings, max_rank: int) -> None:
        self.count, self.settings, self.max_rank = count, settings, max_rank
        self.rng = np.random.default_rng(settings.seed)

    def _one(
        self, system: System, known: Pairs, guess: Train, tol: float
    ) -> tuple[float, alternating.Outcome]:
        spacing = system.spectrum.spacing
        guess = rounded(guess)
        guess = guess.scaled(log=-log_norm(guess))
        height = between(guess, system.operator, guess) - known.values.min(initial=math.inf)
        penalty = (
            4
            * max(
                min(height, 1e3 * (np.ptp(known.values) + spacing)), np.ptp(known.values), spacing
            )
            if known.vectors
            else 0.0
        )
        equations = alternating.Equations(
            system.operator, system.pencils, known.vectors, None, spacing / 2, penalty, False, 0.6
        )
        limits = [self.max_rank] * (len(system.bases) - 1)
        outcome = alternating.solve(
            equations,
            guess,
            tol,
            limits,
            self.settings.deadline,
            self.settings.seed,
            EigenSweeper,
            0.0,
        )
        vector = rounded(outcome.train, tol / 8)
        vector = vector.scaled(log=-log_norm(vector))
        return between(vector, system.operator, vector), outcome._replace(train=vector)

    def _fresh(self, system: System, index: int) -> Train:
        """A mixture of the separable part's vectors, so that no symmetry hides an eigenvalue."""
        vectors = products(system, index + 6)[0].vectors
        weights = 0.3 * self.rng.standard_normal(len(vectors))
        weights[min(index, len(vectors) - 1)] = 1
        return combined(weights, vectors, 1e-3)

    def __call__(
        self, system: System, guesses: Sequence[Train], tol: float, guarded: bool
    ) -> Pairs:
        """At least ``count`` pairs. Sweeps cannot tell apart what is nearly degenerate. So a
        ``guarded`` search goes on while the next eigenvalue is close, and Ritz's method sorts
        them out."""
        pairs = Pairs(np.empty(0), [])
        while (index := len(pairs.vectors)) < min(self.count + _MAX_EXTRA, math.prod(system.free)):
            guess = guesses[index] if index < len(guesses) else self._fresh(system, index)
            if index >= max(self.count, len(guesses)):
                if not guarded:
                    break
                value, (guess, _, _) = self._one(system, pairs, guess, _GUARD)
                if value - np.sort(pairs.values)[self.count - 1] > 0.01 * system.spectrum.spacing:
                    break
            value, (vector, error, obstacle) = self._one(system, pairs, guess, tol)
            pairs = Pairs(
                np.r_[pairs.values, value],
                [*pairs.vectors, vector],
                max(pairs.error, error),
                obstacle,
            )
            if obstacle:
                return pairs
        return self._ritz(system, pairs, tol) if len(pairs.vectors) > 1 else pairs

    def _ritz(self, system: System, pairs: Pairs, tol: float) -> Pairs:
        vectors, size = pairs.vectors, len(pairs.vectors)
        gram, matrix = np.eye(size), np.diag(pairs.values)
        for i, j in zip(*np.tril_indices(size, -1), strict=True):
            gram[i, j] = gram[j, i] = _dot(vectors[i], vectors[j])
            matrix[i, j] = matrix[j, i] = between(vectors[i], system.operator, vectors[j])
        sizes, axes = np.linalg.eigh(gram)
        whitening = axes / np.sqrt(sizes.clip(min=1e-14)) @ axes.T
        matrix = whitening @ matrix @ whitening
        # Within one eigenspace, mixing would only raise the ranks.
        values, mixing = np.linalg.eigh(
            matrix * (abs(matrix) > 1e-3 * tol * system.spectrum.spacing)
        )
        mixed = [combined(weights, vectors, tol / 1e3) for weights in (whitening @ mixing).T]
        return pairs._replace(values=values, vectors=mixed)


def _gap(fine: Pairs, coarse: Sequence[Train], count: int, tol: float, floor: float) -> float:
    """The largest distance of a wanted vector from the coarse vectors of its eigenspace."""
    gaps = []
    for value, vector in zip(fine.values[:count], fine.vectors, strict=False):
        same = [
            own
            for own, other in zip(coarse, fine.values, strict=False)
            if abs(other - value) <= tol
        ]
        weights = np.array([_dot(own, vector) for own in same])
        gaps.append(distance(combined(weights, same, floor), vector) if weights.any() else 1.0)
    return max(gaps)


def lowest(
    pde: PDE, count: int, tol: float, settings: Settings
) -> tuple[np.ndarray, list[Function]]:
    """Eigenvalues, and eigenfunctions of mean square one, or ``AccuracyError``."""
    aim = tol if tol >= MIN_TOLERANCE else 1e-9
    solver = settings.solver(pde.altered(steady=False), aim)
    hierarchy, form, meshes = solver.hierarchy, solver.form, solver.meshes
    while math.prod(float(mesh.size - 2) for mesh in meshes[:50]) < 2 * count + 8:
        meshes = shared(lambda mesh: mesh.enriched(), meshes)
    search, rng = _Deflation(count, settings, solver.max_rank), np.random.default_rng(settings.seed)
    functions: list[Function] = []
    best, errors, inner_tol, guarded = None, [math.inf] * 6, max(aim / 4, 1e-3), True
    sweeping = False
    try:
        while True:
            check_size(meshes)
            levels = hierarchy.levels(meshes)
            spectrum, gap = levels.fine.spectrum, math.inf
            if form.separable or not sweeping:
                # The separable part is cheap, and shows most of what the meshes need.
                pairs = _by_products(levels, count + (not form.separable), aim)
                sweeping = not form.separable and (pairs.error < aim or len(errors) > 14)
                functions, errors = ([], [math.inf] * 6) if sweeping else (functions, errors)
            if sweeping:
                guesses = [levels.coarse.guess(own.separated) for own in functions]
                pairs = search(levels.coarse, guesses, inner_tol, guarded)
                rough = [
                    levels.fine.free_part(levels.coarse.padded(own).mapped(levels.embeddings))
                    for own in pairs.vectors
                ]
                pairs = (
                    pairs._replace(vectors=rough, error=errors[-1])
                    if pairs.obstacle
                    else search(levels.fine, rough, 0.8 * inner_tol, False)
                )
                if not pairs.obstacle:
                    gap = _gap(
                        pairs,
                        rough,
                        count,
                        max(aim, inner_tol / 30) * spectrum.spacing,
                        inner_tol / 100,
                    )
                    pairs, guarded = (
                        pairs._replace(error=SAFETY * gap + 1.25 * pairs.error),
                        gap > 1e-2,
                    )
            errors.append(
                pairs.error + form.worst[0] * (1 + abs(pairs.values).max() / spectrum.spacing)
            )
            functions = [
                levels.fine.function(own).with_estimate(errors[-1]) for own in pairs.vectors
            ]
            if (sweeping or form.separable) and errors[-1] <= min(errors):
                best = pairs.values[:count], functions[:count]
            settings.report(errors[-1])
            if errors[-1] <= aim and (form.separable or (sweeping and not guarded)):
                break
            if pairs.obstacle or settings.deadline.passed:
                raise Stopped(pairs.obstacle or settings.deadline.complaint)
            if min(errors[-6:]) > 0.7 * min(errors[:-6]):
                raise Stopped(STALLED)
            if gap > 3 * inner_tol or inner_tol <= aim / 4:
                weights = rng.choice([-1, 1], len(functions)) * rng.uniform(0.7, 1, len(functions))
                guide = levels.fine.function(
                    Train.stack(
                        [v.scaled(w) for v, w in zip(pairs.vectors, weights.tolist(), strict=True)]
                    )
                )
                meshes = hierarchy.refined(meshes, guide, aim / 8 / math.sqrt(len(functions)))
            inner_tol = max(aim / 4, min(inner_tol, gap / 300))
        if errors[-1] <= tol:
            return pairs.values[:count], functions[:count]
        raise Stopped(f"float64 rounding allows no tol below {MIN_TOLERANCE:g}. Loosen tol")
    except Stopped as stop:
        raise AccuracyError.missed(min(errors), tol, str(stop), best) from None
