"""Dirichlet data under a symmetric sum of one-axis operators, by exponential sums.

Lifted by the thinnest layers of the space, the data load the free functions through one face at a
time, and the load is a product there. On a graded mesh its rough components are 1e12 times its
smooth ones, so sweeps or a rounding would drown those. Here each eigenfunction keeps its digits:
the load is never rounded, and the rule in time has a relative error at every eigenvalue.
"""

import math
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from tnpde.core.functions.separated import Separated
from tnpde.core.linalg import exponential_sums
from tnpde.core.linalg.exponential_sums import TimeRule
from tnpde.core.linalg.pencil import Pencil
from tnpde.core.spaces.box import Face
from tnpde.core.tensors.norms import distance, log_norm
from tnpde.core.tensors.plans import shared, together
from tnpde.core.tensors.rounding import LOSSLESS, rounded
from tnpde.core.tensors.train import Train, on_mode, telescoped
from tnpde.solver.discretisation.tensor.levels import Comparison, Levels
from tnpde.solver.discretisation.tensor.system import System, site_operator

_MAX_WIDTH = 1500  # of the bonds of one sum


def _loads(system: System) -> Iterator[Train]:
    """For each trace, minus the operator times its lift, over the eigenfunctions of the sites."""

    @cache
    def through(pencil: Pencil, k: int) -> dict[Face, Tensor]:
        # Eigenvectors have absolute errors, so they meet the load only after a smoothing solve.
        basis, shift, ones = system.bases[k], pencil.shift, torch.ones_like(pencil.values)
        rows = site_operator(system.layout.axes[k], basis)[: basis.free]
        while (found := torch.linalg.cholesky_ex(pencil.stiffness + torch.diag(shift * ones))).info:
            shift *= 4
        factor, shifted = found.L, pencil.values + shift
        return {
            face: -shifted[:, None] * _turned(pencil, torch.cholesky_solve(rows @ layer, factor))
            for face, layer in basis.extensions(0.0).items()
        }

    first = {pencil: k for k, pencil in reversed(list(enumerate(system.pencils)))}
    for trace in system.form.values:
        around = system.free_part(system.projected(trace.function))
        cores = shared(_turned, system.pencils, around.cores)
        at = system.on_faces(
            trace, lambda k, face: through(system.pencils[k], first[system.pencils[k]])[face], cores
        )
        if len(axes := {face.axis for face in trace.faces}) == 1:
            cores[min(axes)] = at[min(axes)]
            yield Train(tuple(cores), around.log_weights)
        else:
            yield Train(tuple(telescoped(cores, at, cores)), around.log_weights)


def _turned(pencil: Pencil, core: Tensor) -> Tensor:
    return core if pencil.vectors is None else on_mode(pencil.vectors.T, core)


def _sums(system: System, source: Separated, times: TimeRule) -> list[Train] | None:
    """Sums that make up the solution, over all the basis functions; or None if one is too large."""
    volume = (
        Train(tuple(shared(_turned, system.pencils, load.cores)), load.log_weights)
        for load in system.volume(source)
    )
    loads = [*volume, *_loads(system)]
    if len(times.values) * max(load.terms * max(load.ranks) for load in loads) > _MAX_WIDTH:
        return None
    diagonals, sums = shared(Pencil.diagonalised, system.pencils), [system.thin_lift]
    for load in loads:
        flows = together(
            lambda pencil, cores: exponential_sums.flowed(pencil, times, cores, True),
            diagonals,
            load.cores,
        )
        train = exponential_sums.integrated(flows, times, load)
        sums.append(system.padded(train.mapped([pencil.vectors for pencil in system.pencils])))
    return sums


def by_boundary_sums(
    levels: Levels, source: Separated, times: TimeRule, error: float, tol: float
) -> Comparison | None:
    """``Σ w exp(-t L)`` of the source and the boundary data on both levels, with their lift, by a
    rule that has this relative ``error``. None if the sums would be too large."""

    def total(sums: list[Train], slack: float) -> tuple[Train, float]:
        parts = [rounded(part, slack / len(sums)) for part in sums]
        train = rounded(Train.stack(parts), slack)
        sizes = [math.exp(min(log_norm(part) - log_norm(train), 50)) for part in parts]
        return train, slack * (1 + sum(sizes) / len(sums)) + error * sum(sizes[1:])

    fine, coarse = (_sums(system, source, times) for system in (levels.fine, levels.coarse))
    if fine is None or coarse is None:
        return None
    slack = max(tol / 1e3, LOSSLESS)  # on a face, rounding errs by far more than it does in L2
    (train, algebraic), other = (
        total(fine, slack),
        total(coarse, slack)[0].mapped(levels.embeddings),
    )
    return Comparison(
        levels.fine.function(train),
        log_norm(train),
        distance(other, train),
        algebraic,
        summed_coarse=lambda: other,
        untruncated=lambda: levels.fine.function(total(fine, LOSSLESS)[0]),
    )
