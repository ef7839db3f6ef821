"""Any system's solution, by the alternating solver."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from tnpde.core.context import Context
from tnpde.core.estimate import Budget
from tnpde.core.functions.function import Function
from tnpde.core.limits import Stalled
from tnpde.core.linalg import amen
from tnpde.core.linalg.amen import LinearSystem, Outcome
from tnpde.core.linalg.pencil import Pencil
from tnpde.core.tensors.mpo import transposed
from tnpde.core.tensors.norms import log_norm
from tnpde.core.tensors.plans import shared
from tnpde.core.tensors.rounding import factored, rounded
from tnpde.core.tensors.train import Train
from tnpde.solver.discretisation.tensor.system import Load, System
from tnpde.solver.problems.weak_form import WeakForm

STRONG_ADVECTION = 8.0  # beyond it, iterations cost more than the triangular solves that save them


class SweepSchedule:
    """The tolerance of the sweeps. It runs ahead of the two-level difference by a fixed factor, so
    that spaces which are still too coarse are not solved in to the final accuracy."""

    def __init__(self, budget: Budget, start: Function | None, form: WeakForm) -> None:
        self.budget, self.final = budget, budget.algebraic
        first, self.lead = (2e-3, 50) if form.high_rank else (4e-4, 300)
        if start is not None and start.error_estimate:
            first = min(first, start.error_estimate / self.lead)
        # On two axes the sweeps cost less than the bases, at any tolerance.
        self.tol = max(self.final, first * (form.box.dim > 2))

    def hides(self, difference: float) -> bool:
        """Whether a difference may be the sweeps' own error, and no fault of the spaces."""
        if self.tol <= self.budget.least_algebraic:
            return False
        return difference <= self.tol * (3 if self.tol > self.final else 0.5)

    def tighten(self, difference: float) -> None:
        if self.tol <= self.final and difference < 2 * self.tol:
            self.final = max(self.final / 2, self.budget.least_algebraic)
        self.tol = max(self.final, min(self.tol, difference / self.lead))


def equations(system: System, load: Load, condition: float = 1.0) -> LinearSystem:
    """A system's equations, with the preconditioner that suits its operator.

    A preconditioned residual understates the error by as much as the preconditioner is off. That
    is the contrast of the diffusion, or more near a singular operator: up to its ``condition``.
    Parameters seldom take the extremes that set the contrast.
    """
    form, spectrum = system.form, system.spectrum
    indefinite = spectrum.lowest < spectrum.spacing / 10 and not form.constant_null_space
    plain = (t.factors[0].test or len(t.factors) > 1 for t in form.terms)  # nothing but diffusion
    indefinite = indefinite and form.equation.stationary and not all(plain)
    skew = form.box.timed or spectrum.skewness > (1.5 if indefinite else STRONG_ADVECTION)
    exact = form.separable and not form.constant_null_space and (form.symmetric or skew)
    contrast = 1.0 if form.separable else form.contrast
    contrast = max(math.sqrt(contrast), contrast / 10) if form.box.random else contrast
    contrast = max(contrast * (1 + 99 * indefinite) * system.layout.dissipation.contrast, condition)
    floor = (
        system.layout.anchor / 1e3
        if form.constant_null_space
        else 1e-10 * spectrum.spacing * (not exact)
    )
    volume, lift = load
    settings = floor, None if exact else contrast, skew, 0.5
    long_waves = form.equation.stationary and (indefinite or not form.symmetric)
    return LinearSystem(
        system.operator, system.preconditioner, volume, lift, *settings, long_waves=long_waves
    )


def first_guess(system: System, load: Load) -> Train:
    """A train of low rank that has the shape of the data and about the size of the solution."""
    size = max(abs(system.spectrum.lowest), min(system.spectrum.spacing, system.spectrum.highest))
    parts = [train.scaled(1 / size) for train in load.volume]
    parts += [] if load.lift is None else [system.free_part(load.lift)]
    low = [8] * len(system.bases)
    return rounded(Train.stack([rounded(part, 1e-3, low) for part in parts]), 1e-3, low)


def solve_free(
    system: System, right: Train, tol: float, context: Context, adjoint: bool = False
) -> Outcome:
    """``A⁻¹ right``, or for the ``adjoint`` ``A⁻ᵀ right``, on the free functions: by sparse factors
    where those are the quicker, which the system then keeps, and else by sweeps."""
    if (banded := system.banded()) is not None:
        spans = [basis.coefficients[:, : basis.free].cpu() for basis in system.bases]
        log_scale = log_norm(right)
        block = right.to("cpu").scaled(log=-log_scale).mapped(spans).dense().numpy()
        weights, error = banded.solve(block.reshape(len(block), -1), tol, adjoint)
        solution = torch.from_numpy(banded.coefficients(weights).reshape(block.shape))
        train = factored(solution, tol / 10).mapped([span.T for span in spans])
        failure = None if error <= tol else Stalled("Rounding errors spoil the sparse factors.")
        return Outcome(train.scaled(log=log_scale).to(right.device), error + tol / 10, failure)
    load = Load([right], None)
    linear = equations(system, load)
    if adjoint and not system.form.symmetric:
        pencils = shared(lambda pencil: Pencil(pencil.stiffness.T, pencil.mass), linear.pencils)
        linear = replace(linear, operator=shared(transposed, linear.operator), pencils=pencils)
    limits = [context.rank_limit] * (len(system.bases) - 1)
    return amen.solve(linear, first_guess(system, load), tol, limits, context.deadline)


def solve_system(
    system: System,
    load: Load,
    guess: Train,
    tol: float,
    context: Context,
    near: float = 1.0,
    condition: float = 1.0,
    checking: bool = False,
    impatient: bool = False,
) -> Outcome:
    """The solution's coefficients in all the basis functions, boundary values included. One that
    is only ``checking`` a converged guess, from a richer space, may stop sooner."""
    max_ranks: Sequence[int] = [context.rank_limit] * (len(system.bases) - 1)
    for _ in range(2):
        linear = replace(equations(system, load, condition), impatient=impatient)
        deadline, enough = context.deadline, 2 * tol * checking
        outcome = amen.solve(
            linear, guess, tol, max_ranks, deadline, near=near, trust=checking, enough=enough
        )
        whole = system.padded(outcome.train)
        if load.lift is None:
            return outcome._replace(train=whole)
        # The free part may be larger than the solution, and must then be the more accurate.
        whole, guess = rounded(Train.stack([whole, load.lift])), outcome.train
        growth = math.exp(min(50.0, log_norm(guess) - log_norm(whole)))
        if growth < 3 or outcome.failure:
            break
        tol = max(tol / growth, 1e-15)
    return Outcome(whole, outcome.error * growth, outcome.failure)
