"""Meshes for a coupled problem, from the solution of its separable part.

That has the same layers at edges and corners, and by exponential sums it costs less than one
sweep. So the sweeps need not solve on each mesh on the way.
"""

from collections.abc import Sequence

from torch import Tensor

from tnpde.core.context import check_time
from tnpde.core.functions.function import Function
from tnpde.core.functions.separated import Separated
from tnpde.core.limits import MAX_FEATURES
from tnpde.core.linalg import exponential_sums
from tnpde.core.linalg.pencil import Pencil
from tnpde.core.spaces.space import NestedSpace
from tnpde.core.tensors.plans import together
from tnpde.core.tensors.train import Train
from tnpde.solver.discretisation.tensor.hierarchy import Hierarchy
from tnpde.solver.discretisation.tensor.system import System

_STEPS = 8
_ALIKE = 3.0  # the factor within which both solutions must be missed alike
_LOW_RANK = 4  # of a load, past which its exponential sum is no longer cheap


def _separable_solution(system: System, source: Separated, tol: float) -> Function:
    times, load = system.spectrum.times(tol, 1.5), Train.stack(system.volume(source))

    def flow(pencil: Pencil, cores: Tensor) -> exponential_sums.Flow:
        return exponential_sums.flowed(pencil, times, cores, symmetric=True)

    flows = together(flow, system.pencils, load.cores)
    return system.function(exponential_sums.integrated(flows, times, load))


def refined_ahead(
    hierarchy: Hierarchy, spaces: Sequence[NestedSpace], source: Separated, u: Function, tol: float
) -> list[NestedSpace] | None:
    """Spaces that are likely to miss only ``tol`` of the solution, which is ``u`` in the enriched
    ``spaces``. None, unless those miss about as much of the separable part's solution."""
    form, system = hierarchy.form, hierarchy.levels(spaces).fine
    if form.values or form.box.random or form.constant_null_space or source.is_zero:
        return None
    cheap = source.train.terms * max(source.train.ranks) ** 2 <= _LOW_RANK**2
    if not cheap or system.spectrum.lowest <= 0 or system.spectrum.skewness > 1.5:
        return None
    missed, guide = hierarchy.indicator(spaces, u), _separable_solution(system, source, tol)
    ratio = missed / (hierarchy.indicator(spaces, guide) + 1e-300)
    if not 1 / _ALIKE < ratio < _ALIKE:
        return None
    result = hierarchy.refined(spaces, u, tol)
    for _ in range(_STEPS):
        check_time()
        if max(space.size for space in result) > MAX_FEATURES / 8:
            break
        guide = _separable_solution(hierarchy.levels(result).fine, source, tol)
        if ratio * hierarchy.indicator(result, guide) <= 1.5 * tol:
            break
        result = hierarchy.refined(result, guide, tol / ratio)
    return result
