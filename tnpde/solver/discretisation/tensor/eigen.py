"""The lowest eigenpairs of a symmetric operator on a box, to a tolerance."""

import math
from collections.abc import Sequence

import numpy as np

from tnpde.core.functions.function import Function
from tnpde.core.limits import MIN_TOLERANCE, AccuracyError
from tnpde.core.tensors.norms import distance
from tnpde.core.tensors.plans import shared
from tnpde.core.tensors.train import Train, dot
from tnpde.solver.discretisation.tensor.deflation import Deflation, combined
from tnpde.solver.discretisation.tensor.linear import (
    SAFETY,
    STALLED,
    Stopped,
    check_size,
    too_rough,
)
from tnpde.solver.discretisation.tensor.product_states import Pairs, by_products
from tnpde.solver.discretisation.tensor.settings import Settings
from tnpde.solver.problems.pde import PDE


def _gap(fine: Pairs, coarse: Sequence[Train], count: int, tol: float, floor: float) -> float:
    """The largest distance of a wanted vector from the coarse vectors of its eigenspace."""
    gaps = []
    for value, vector in zip(fine.values[:count], fine.vectors, strict=False):
        same = [
            own
            for own, other in zip(coarse, fine.values, strict=False)
            if abs(other - value) <= tol
        ]
        weights = np.array([dot(own, vector) for own in same])
        gaps.append(distance(combined(weights, same, floor), vector) if weights.any() else 1.0)
    return max(gaps)


def lowest(
    pde: PDE, count: int, tol: float, settings: Settings
) -> tuple[np.ndarray, list[Function]]:
    """Eigenvalues, and eigenfunctions of mean square one, or ``AccuracyError``."""
    aim = tol if tol >= MIN_TOLERANCE else 1e-9
    solver = settings.solver(pde.altered(steady=False), aim)
    hierarchy, form, spaces = solver.hierarchy, solver.form, solver.spaces
    while math.prod(float(space.size - 2) for space in spaces[:50]) < 2 * count + 8:
        spaces = shared(lambda space: space.enriched(), spaces)
    search, rng = Deflation(count, settings, solver.max_rank), np.random.default_rng(settings.seed)
    functions: list[Function] = []
    best, errors, inner_tol, guarded = None, [math.inf] * 6, max(aim / 4, 1e-3), True
    sweeping = False
    try:
        if form.worst[0] > aim:
            raise too_rough(form.worst[1], form.worst[0], settings.deadline)
        while True:
            check_size(spaces)
            levels = hierarchy.levels(spaces)
            spectrum, gap = levels.fine.spectrum, math.inf
            if form.separable or not sweeping:
                # The separable part is cheap, and shows most of what the meshes need.
                pairs = by_products(levels, count + (not form.separable), aim)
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
                    pairs = pairs._replace(error=SAFETY * gap + 1.25 * pairs.error)
                    guarded = gap > 1e-2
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
                spaces = hierarchy.refined(spaces, guide, aim / 8 / math.sqrt(len(functions)))
            inner_tol = max(aim / 4, min(inner_tol, gap / 300))
        if errors[-1] <= tol:
            return pairs.values[:count], functions[:count]
        raise Stopped(f"float64 rounding allows no tol below {MIN_TOLERANCE:g}. Loosen tol")
    except Stopped as stop:
        raise AccuracyError.missed(min(errors), tol, str(stop), best) from None
