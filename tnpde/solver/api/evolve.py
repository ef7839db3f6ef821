"""The verbs for time and for eigenvalues."""

import math
from functools import partial
from typing import Any

import numpy as np
import sympy as sp
import torch
from torch import Tensor

from tnpde.core.fields.field import as_field
from tnpde.core.functions.autograd import attached
from tnpde.core.functions.function import Function
from tnpde.core.limits import MAX_EIGENPAIRS, AccuracyError, check_tol
from tnpde.core.spaces.box import TIME
from tnpde.core.spaces.fem.mesh import Mesh
from tnpde.solver.algorithms.adjoint import Bindings
from tnpde.solver.algorithms.differences import Differences
from tnpde.solver.algorithms.time.trajectory import MeshTrajectory, Trajectory
from tnpde.solver.api.arguments import check_device, check_pde
from tnpde.solver.api.methods import Galerkin
from tnpde.solver.discretisation.fem.shift_invert import lowest_on_mesh
from tnpde.solver.discretisation.tensor.eigen import lowest
from tnpde.solver.learning.loop import reporting
from tnpde.solver.problems.pde import PDE


def _galerkin(method: Any, verb: str) -> Galerkin:
    if not isinstance(method, Galerkin | None) or (method and (method.features or method.groups)):
        raise TypeError(
            f"{verb} takes method=Galerkin(max_rank=, time_limit=), not {method!r:.80}."
        )
    return method or Galerkin()


def _check_sign(pde: PDE, what: str) -> None:
    if pde.sign < 0:
        raise ValueError(
            f"With second derivatives of this sign, as in Δu, {what}. Negate the terms."
        )


def evolve(
    pde: PDE,
    initial: Any,
    t_end: float,
    source: Any = 0,
    tol: float = 1e-6,
    *,
    values: Any = None,
    method: Galerkin | None = None,
    device: Any = None,
    progress: bool | None = None,
    seed: int = 0,
) -> Trajectory:
    """The solution of ``u_t + (the PDE's left side) = source`` from ``u = initial`` at time zero.

    Every field but ``initial`` may depend on ``tn.t``, and as a callable gets time as its last
    column. ``.at(t)`` gives a ``Function`` within ``tol``, and refines where it must.
    """
    pde = check_pde(pde)
    tol = check_tol(tol)
    where = check_device(device)
    own = _galerkin(method, "evolve")
    if isinstance(pde.domain, Mesh) and pde.box.random:
        raise ValueError("On a Mesh, evolve takes no random parameters. Bind each with values=.")
    kind = MeshTrajectory if isinstance(pde.domain, Mesh) else Trajectory
    if (
        isinstance(t_end, bool | str)
        or not hasattr(t_end, "__float__")
        or not 0 < float(t_end) < math.inf
    ):
        raise ValueError(f"t_end must be a positive number, not {t_end!r}.")
    box, bindings = pde.box, Bindings(values, (*pde.box.x, TIME))
    start, right = as_field(initial, box, "The initial value"), as_field(source, box, "The source")

    def compute(numbers: dict[sp.Symbol, float], tol: float) -> Trajectory:
        whole = box.during(0.0, float(t_end))
        _check_sign(pde.bound(numbers, whole), "the equation runs backwards and has no solution")
        right.bound(whole, numbers).check_symbols()
        first = start.bound(box, numbers | {TIME: 0.0})
        first.check_symbols()
        with reporting(progress, "evolve") as report:
            settings = partial(own.settings, where, seed, report)
            return kind(
                pde.substituted(numbers),
                first,
                right.bound(box, numbers),
                float(t_end),
                tol,
                settings,
            ).run()

    result = compute(bindings.numbers, tol)
    if bindings.tensors:
        differences = Differences(bindings, compute, result, tol)
        result.track = lambda u, time: u.depending(differences.of(lambda side: side.value(time)))
    return result


def eigs(
    pde: PDE,
    k: int = 1,
    tol: float = 1e-6,
    *,
    values: Any = None,
    method: Galerkin | None = None,
    device: Any = None,
    progress: bool | None = None,
    seed: int = 0,
) -> tuple[Tensor, list[Function]]:
    """The ``k`` lowest eigenvalues of a symmetric operator, and orthonormal eigenfunctions.

    ``tol`` bounds each function's distance from its eigenspace. Eigenvalues that differ by less
    than ``tol`` times the spectrum's spacing count as one, and are accurate to about ``tol²``.
    """
    pde = check_pde(pde)
    tol = check_tol(tol)
    where = check_device(device)
    own = _galerkin(method, "eigs")
    if isinstance(k, bool) or not hasattr(k, "__index__") or not 1 <= k <= MAX_EIGENPAIRS:
        raise ValueError(f"k must be an integer from 1 to {MAX_EIGENPAIRS:,}, not {k!r}.")
    faults = {
        "advection, which is not symmetric": any(
            p.trial is not None and p.test is None for p in pde.parts
        ),
        "boundary data that are not zero": pde.boundary.has_data,
        "a nonlinearity": pde.nonlinearity,
        "random parameters; bind each with values=": pde.box.random,
    }
    for fault in filter(faults.get, faults):
        raise ValueError(f"eigs cannot take a PDE with {fault}.")
    bindings = Bindings(values, pde.box.x)

    def finished(pairs: tuple[np.ndarray, list[Function]]) -> tuple[Tensor, list[Function]]:
        return torch.from_numpy(pairs[0].copy()).to(where), [
            _normalised(u.to(where)) for u in pairs[1]
        ]

    def compute(numbers: dict[sp.Symbol, float], tol: float) -> tuple[Tensor, list[Function]]:
        _check_sign(bound := pde.bound(numbers), "the spectrum has no lowest end")
        try:
            with reporting(progress, "eigs") as report:
                settings = own.settings(where, seed, report)
                if isinstance(pde.domain, Mesh):
                    return finished(
                        lowest_on_mesh(bound, int(k), tol, seed, settings.deadline, report)
                    )
                return finished(lowest(bound, int(k), tol, settings))
        except AccuracyError as error:
            error.best = error.best and finished(error.best)
            raise

    eigenvalues, functions = compute(bindings.numbers, tol)
    if not bindings.tensors:
        return eigenvalues, functions
    differences = Differences(bindings, compute, (eigenvalues, functions), tol)

    def pull(weights: Tensor) -> list[float]:
        rows = weights.nonzero()[:, 0]
        slopes = (
            differences.quotient(index, lambda side: side[0][rows])
            for index in range(len(bindings.tensors))
        )
        return [float(weights[rows] @ own) for own in slopes]

    def aligned(index: int, side: tuple[Tensor, list[Function]]) -> Function:
        other = side[1][index]
        return other if (other - functions[index]).norm() < 2**0.5 else -other

    tracked = [
        u.depending(differences.of(partial(aligned, index))) for index, u in enumerate(functions)
    ]
    return attached(eigenvalues, bindings.tensors, pull), tracked


def _normalised(u: Function) -> Function:
    """Of norm one, and with an integral that is not negative."""
    mean = u.averaged(range(u.box.dim))
    negative = not mean.is_zero and mean.scaled(log=-mean.log_norm).mean() < 0
    return u.rescaled(-1.0 if negative else 1.0, -float(u.log_norm()))
