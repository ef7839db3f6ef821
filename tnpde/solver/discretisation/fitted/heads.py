"""The heads for given hidden layers: the Galerkin equations for a block of loads."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tnpde.core.context import Context
from tnpde.core.limits import AccuracyError
from tnpde.core.linalg import amen, exponential_sums
from tnpde.core.linalg.exponential_sums import TimeRule
from tnpde.core.linalg.pencil import Pencil
from tnpde.core.spaces.basis import Basis, Constraints, Plain, stand_in
from tnpde.core.spaces.features import Combination, Features, legendre_on
from tnpde.core.tensors.gramians import rounded_by_gramians
from tnpde.core.tensors.mpo import IDENTITY
from tnpde.core.tensors.norms import log_norm, term_norms
from tnpde.core.tensors.plans import shared
from tnpde.core.tensors.rounding import rounded, rounded_sum, svd
from tnpde.core.tensors.train import Train
from tnpde.solver.discretisation.tensor.sweeps import equations
from tnpde.solver.discretisation.tensor.system import Layout, Load, System

_MAX_BOND = 600  # of an exponential sum that is still quicker to round than sweeps are


class Block(NamedTuple):
    """A block of solutions: its part in the ``free`` functions, and the ``whole`` with the lift of
    the Dirichlet data. ``failure`` is what kept its algebraic ``error`` from the tolerance."""

    free: Train
    whole: Train
    error: float
    failure: AccuracyError | None = None


def system_in(
    features: Sequence[Features], layout: Layout, cut: float, device: torch.device
) -> tuple[System, list[Tensor]]:
    """The equations in an orthonormal basis of each site's features; and the maps from those bases
    to the features. A combination of unit features that is smaller than ``cut`` is left out.

    A map is ``whitening @ basis.weights``, and only the first factor is returned. It has huge
    columns for what a solution hardly uses, and the product would spread their rounding errors.
    """

    def basis(site: Features, constraints: Constraints | None) -> tuple[Basis, Tensor]:
        if constraints is None:  # a parameter, whose basis is orthonormal for its law
            norms = site.coefficients.norm(dim=0)
            vectors, values, right = svd(site.coefficients / norms)
            keep = values > cut * values[0]
            plain = Plain(Combination(legendre_on(site.partitions[0]), vectors[:, keep]), device)
            plain.weights = torch.diag(plain.matrix.new_ones(plain.size))
            return plain, ((right.T / values)[:, keep] / norms[:, None]).to(device)
        polynomials, whitening = stand_in(site, cut)
        result = Basis(polynomials, constraints, device, cut if site.dim > 1 else 1e-12)
        if not result.free:
            raise AccuracyError("No combination of these features meets the boundary conditions.")
        return result, whitening.to(device)

    form, known = layout.form, dict[Constraints, Constraints]()
    constraints = [
        known.setdefault(given, given) if group[0] in form.box.space else None
        for group, given in zip(
            layout.groups, map(form.boundary.constraints, layout.groups), strict=True
        )
    ]
    bases, maps = zip(*shared(basis, features, constraints), strict=True)
    return System(layout, bases), list(maps)


def with_leg(pencils: Sequence[Pencil], count: int) -> list[Pencil]:
    """The pencils of a block, along whose first site the operator does nothing."""
    return [Pencil(pencils[0].values.new_zeros(count, count)), *pencils]


def solve_block(
    system: System, load: Load, guess: Train | None, tol: float, near: float, context: Context
) -> Block:
    """The solutions to the relative error ``tol``, from a ``guess`` that is so ``near`` them."""
    sizes, limits = [basis.size for basis in system.bases], [context.rank_limit] * len(system.free)
    if (summed := _by_sums(system, load, tol / 3)) is not None:
        if max((free := rounded_by_gramians(summed, tol)).ranks) <= context.rank_limit:
            return Block(free, _resized(free, sizes), 0.0 if max(free.ranks) == 1 else tol / 2)
        guess = free

    parts = [*load.volume, *([] if load.lift is None else [_resized(load.lift, system.free)])]
    count = limits[0] = parts[0].modes[0]
    linear = equations(system, load)
    pencils = with_leg(linear.pencils, count)
    linear = replace(linear, operator=[IDENTITY, *linear.operator], pencils=pencils)
    guess = guess or rounded_sum([rounded(part.scaled(log=-log_norm(part))) for part in parts], tol)
    for _ in range(2):
        guess, error, failure = amen.solve(linear, guess, tol, limits, context.deadline, near=near)
        free = rounded(guess, tol / 2)
        if load.lift is None:
            return Block(free, _resized(free, sizes), error, failure)
        # The free part may be larger than the solution, and must then be the more accurate.
        whole = rounded(Train.stack([_resized(free, sizes), load.lift]))
        growth = math.exp(min(50.0, log_norm(free) - log_norm(whole)))
        if growth < 3 or failure:
            break
        tol = max(tol / growth, 1e-15)
    return Block(free, whole, error * growth, failure)


def _by_sums(system: System, load: Load, tol: float) -> Train | None:
    """By an exponential sum, if the operator is a positive sum of one-axis operators."""
    form, lowest = system.form, system.spectrum.lowest
    plain = form.separable and form.symmetric and not form.constant_null_space
    if not plain or load.lift is not None or lowest <= 0:
        return None
    whole = rounded_sum([rounded(part) for part in load.volume])
    pencils, gain = with_leg(system.pencils, whole.modes[0]), 0.1 / lowest
    while True:  # these errors are absolute, so they must know the size of the solution
        right = rounded(whole, tol * gain * lowest)
        times = TimeRule.within(max(tol * gain, 1e-17 / lowest), lowest)
        if len(times.values) * max(right.ranks) > _MAX_BOND:
            return None
        flows = shared(
            lambda p, c, t=times: exponential_sums.flowed(p, t, c[None], True), pencils, right.cores
        )
        result = exponential_sums.integrated([(c[0], logs[0]) for c, logs in flows], times, right)
        # The terms have positive inner products, so the sum is at least the root of their squares.
        logs = term_norms(result) + result.log_weights - log_norm(right)
        assumed, gain = gain, math.exp(max(float((2 * logs).logsumexp(0)) / 2, -600))
        if gain > assumed / 2:
            return result.selected((logs > math.log(tol * gain / 3)).nonzero()[:, 0])


def _resized(block: Train, sizes: Sequence[int]) -> Train:
    """A block with its modes cut or padded to these sizes."""
    pairs = zip(block.cores[1:], sizes, strict=True)
    cores = (torch.nn.functional.pad(core, (0, 0, 0, n - core.shape[2])) for core, n in pairs)
    return Train((block.cores[0], *cores), block.log_weights)
