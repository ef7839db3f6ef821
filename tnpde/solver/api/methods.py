"""The choice of method: what a solve may use, and where it stops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch

from tnpde.core.fields.field import Field
from tnpde.core.functions.function import Function
from tnpde.core.limits import Deadline, RoughData
from tnpde.core.spaces.features import Features
from tnpde.core.spaces.fem.mesh import Mesh
from tnpde.solver.algorithms.newton import Newton
from tnpde.solver.algorithms.rough import Successive, blurred, with_blurred_data
from tnpde.solver.api.arguments import check_plain
from tnpde.solver.discretisation.fem.stationary import solve_on_mesh
from tnpde.solver.discretisation.fitted.families import Family, Neural, Sized
from tnpde.solver.discretisation.fitted.refit import solve_in, unsuitable
from tnpde.solver.discretisation.tensor.hierarchy import Spaces
from tnpde.solver.discretisation.tensor.linear import Refinement, Report, Solver, silent
from tnpde.solver.discretisation.tensor.settings import Settings
from tnpde.solver.problems.pde import PDE

SHORT_LIMIT, LONG_LIMIT = 90.0, 280.0  # seconds


def check_limits(time_limit: Any, **counts: Any) -> None:
    for name, count in counts.items():
        if count is not None and not (hasattr(count, "__index__") and count >= 1):
            raise ValueError(f"{name} must be a positive integer, not {count!r}.")
    if time_limit is not None and not time_limit > 0:
        raise ValueError(f"time_limit must be a positive number of seconds, not {time_limit!r}.")


@runtime_checkable
class Method(Protocol):
    """A way to solve a PDE."""

    def prepare(
        self, pde: PDE, tol: float, device: torch.device, seed: int
    ) -> Callable[[Field, Report], Function]:
        """A function that meets ``tol`` for a source or raises ``AccuracyError``. It tells the
        report each new error estimate, and may keep work from one source to the next."""


@dataclass(frozen=True)
class Galerkin:
    """Galerkin's method on tensor trains.

    Parameters
    ----------
    features : optional
        By default, piecewise polynomials that adapt, and Fourier modes on smooth periodic axes;
        for ``learn``, ``Neural()``. Otherwise ``Neural(...)``, or a callable from a size to your
        own ``Features``.
    max_rank : int, optional
        The largest rank to solve with. By default the alternating solver stops at 256, and
        exponential sums, whose bonds are diagonal, have no limit.
    groups : list of list of int, optional
        The axes of each core, up to three, for features other than the default.
    time_limit : float, optional
        Seconds after which a call gives up: by default 90 for one source, and 280 with
        parameters and for the other verbs.
    """

    features: Family | Callable[[int], Features] | None = None
    max_rank: int | None = None
    groups: Sequence[Sequence[Any]] | None = None
    time_limit: float | None = None

    def __post_init__(self) -> None:
        if self.features is Neural:
            raise TypeError("features takes an instance: Neural(), not Neural.")
        if not (
            self.features is None or isinstance(self.features, Family) or callable(self.features)
        ):
            raise TypeError(
                f"features must be Neural(), or a callable from a size to Features, not "
                f"{self.features!r:.60}."
            )
        check_limits(self.time_limit, max_rank=self.max_rank)

    def prepare(self, pde: PDE, tol: float, device: torch.device, seed: int) -> Prepared:
        return Prepared(self, pde, tol, device, seed)

    def settings(self, device: torch.device, seed: int, report: Report = silent) -> Settings:
        """Those of a call that makes many linear solves."""
        return Settings(
            self.max_rank, device, seed, Deadline(self.time_limit or LONG_LIMIT), report
        )


class Prepared:
    """Galerkin's method, bound to a PDE. The first call sets it up, within its own time limit."""

    def __init__(
        self, method: Galerkin, pde: PDE, tol: float, device: torch.device, seed: int
    ) -> None:
        self.method, self.pde, self.tol, self.device, self.seed = method, pde, tol, device, seed
        self.groups = pde.box.groups(method.groups)
        if method.features is None and method.groups is not None:
            raise ValueError("groups needs features of several axes, such as features=Neural().")
        if method.features is not None:
            check_plain(pde, "Features other than the default")
            if reason := unsuitable(pde, self.groups):
                raise ValueError(reason)
        self.existing: Solver | None = None

    def deadline(self, long: bool = False) -> Deadline:
        default = LONG_LIMIT if long or self.pde.box.random else SHORT_LIMIT
        return Deadline(self.method.time_limit or default)

    def solver(self, deadline: Deadline | None = None) -> Solver:
        """The solver in the default features, which also certifies all others."""
        if self.existing is None:
            tol = self.tol if self.method.features is None else self.tol / 10
            limit = deadline or self.deadline()
            self.existing = Solver(
                self.pde, tol, self.method.max_rank, self.device, self.seed, limit
            )
        return self.existing

    def _blurred(self, source: Field, deadline: Deadline, blur: float, tol: float) -> Function:
        settings = self.method.max_rank, self.device, self.seed, deadline
        solver = Solver(with_blurred_data(self.pde, blur), tol, *settings)
        return solver.solve(blurred(source, blur), tol, deadline)

    def __call__(self, source: Field, report: Report) -> Function:
        return self.solved(source, report)[0]

    def solved(
        self, source: Field, report: Report, guess: Field | None = None
    ) -> tuple[Function, Callable[[], Spaces] | None]:
        """The solution, and where there is one the spaces of the linear system that it solves."""
        deadline, features = self.deadline(), self.method.features
        if self.pde.nonlinearity:
            newton = Newton(self.pde, source, self.method.settings(self.device, self.seed, report))
            u = newton.continued(self.tol) if guess is None else newton.guessed(guess, self.tol)
            return u, None if u.on_mesh else lambda: newton.jacobian(u, self.tol)
        if isinstance(self.pde.domain, Mesh):
            settings = self.tol, self.method.max_rank, self.device, self.seed
            return solve_on_mesh(self.pde, source, *settings, deadline, report), None
        if features is None:
            run = Refinement(self.solver(deadline), source, self.tol, deadline, report)
            try:
                return run.run(), lambda: (run.solver.hierarchy, run.spaces)
            except RoughData as failure:
                if deadline.passed or self.solver().form.worst[0] > self.tol:
                    raise
                compute = partial(self._blurred, source, deadline)
                return Successive(compute, self.tol, failure).value(lambda u: u), None
        family = features if isinstance(features, Family) else Sized(features)
        return solve_in(
            self.solver(deadline), source, family, self.groups, self.tol, deadline
        ), None
