"""The verbs that keep the accuracy contract.

``tol`` is the relative L2 error against the true solution of the PDE. Each verb meets it or
raises ``AccuracyError``. ``progress`` is by default not shown in a log, and ``seed`` fixes
the samples that approximate and validate fields, and the networks' initial weights. ``values``
gives numbers to further symbols in the fields; where they are tensors, gradients flow to them.
"""

from dataclasses import replace
from typing import Any

from tnpde.core.fields.field import as_field
from tnpde.core.functions.function import Function
from tnpde.core.kernels.low_rank import DecGreenNetTT
from tnpde.core.limits import AccuracyError, check_tol
from tnpde.solver.algorithms.adjoint import Bindings
from tnpde.solver.api.arguments import (
    check_constant,
    check_device,
    check_pde,
    check_plain,
    check_sources,
)
from tnpde.solver.api.green import Green, LearnedGreen
from tnpde.solver.api.methods import Galerkin, Method
from tnpde.solver.discretisation.fitted.families import Neural
from tnpde.solver.discretisation.fitted.refit import shortfall
from tnpde.solver.learning.heads import Alternating, HeadSteps
from tnpde.solver.learning.loop import run
from tnpde.solver.problems.pde import PDE


def green(
    pde: PDE,
    tol: float = 1e-6,
    *,
    values: Any = None,
    method: Method | None = None,
    device: Any = None,
    progress: bool | None = None,
    seed: int = 0,
) -> Green:
    """The Green's function of a PDE, for every source."""
    bindings = Bindings(values, check_pde(pde).box.x)
    if not (method is None or (isinstance(method, Method) and not isinstance(method, type))):
        raise TypeError(f"method must be a Method such as Galerkin(), not {method!r:.60}.")
    return Green(
        pde, check_tol(tol), method or Galerkin(), bindings, check_device(device), seed, progress
    )


def solve(
    pde: PDE,
    source: Any = 0,
    tol: float = 1e-6,
    *,
    guess: Any = None,
    values: Any = None,
    method: Method | None = None,
    device: Any = None,
    progress: bool | None = None,
    seed: int = 0,
) -> Function:
    """The solution of a PDE for one source. With a nonlinearity it is the one on the branch from
    N = 0, or the one that Newton's method reaches from the field ``guess``."""
    if isinstance(source, list | tuple):
        raise TypeError(
            f"solve takes one source, not the list {source!r:.60}. Use green(pde)(sources)."
        )
    own = green(pde, tol, values=values, method=method, device=device, progress=progress, seed=seed)
    start = (
        None
        if guess is None
        else as_field(guess.detach() if isinstance(guess, Function) else guess, pde.box, "guess")
    )
    return own.solve(as_field(source, pde.box, "The source"), start)


def learn(
    pde: PDE,
    sources: Any,
    tol: float = 1e-6,
    *,
    values: Any = None,
    method: Galerkin | None = None,
    device: Any = None,
    progress: bool | None = None,
    seed: int = 0,
) -> LearnedGreen:
    """A Green's function of neural networks, for the family that the sources span.

    It chooses the ranks and the widths. ``G.model`` is the trained ``DecGreenNetTT``, and ``G``
    raises for a source on which that misses ``tol``.
    """
    bindings = check_constant(Bindings(values, check_pde(pde).box.x), "learn")
    pde = check_plain(pde.bound(bindings.numbers), "learn")
    fields = check_sources(sources, pde, bindings)
    tol = check_tol(tol)
    method = method or Galerkin()
    if not fields:
        raise ValueError("sources is empty; learn needs at least one.")
    features = (method.features or Neural()) if isinstance(method, Galerkin) else None
    if not isinstance(features, Neural):
        raise TypeError(f"learn takes method=Galerkin(features=Neural(...)), not {method!r:.100}.")
    prepared = replace(method, features=features).prepare(pde, tol, check_device(device), seed)
    hidden = None if features.width is None else [features.width]
    model = DecGreenNetTT(pde, groups=prepared.groups, hidden=hidden, seed=seed).to(prepared.device)
    model.impose(pde.boundary.zero_faces)
    deadline = prepared.deadline(long=True)
    stepper = HeadSteps(
        model, prepared.solver(deadline), fields, Alternating(tol, features.trained), deadline
    )
    history = run(stepper, progress=progress)
    result = LearnedGreen(prepared, model, bindings, progress)
    if history.stopped == "interrupted" and not history.best_step:
        raise KeyboardInterrupt
    if not stepper.error <= tol:
        interrupted = "training was interrupted" if history.stopped == "interrupted" else ""
        raise AccuracyError.missed(
            stepper.error, tol, interrupted or shortfall(stepper.cause, deadline), result
        )
    return result
