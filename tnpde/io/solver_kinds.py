"""How PDEs, Green's functions, trajectories and training state are taken apart and rebuilt."""

from dataclasses import fields
from functools import partial
from typing import Any

import torch

from tnpde.core.limits import AccuracyError
from tnpde.core.spaces.fem.mesh import Mesh
from tnpde.core.spaces.hp import DiscontinuousSpace, FourierSpace, HpSpace
from tnpde.io.records import Kind, kind
from tnpde.solver.algorithms.adjoint import Bindings
from tnpde.solver.algorithms.rough import Blurred, Successive
from tnpde.solver.algorithms.time.marching import State, TimeStep
from tnpde.solver.algorithms.time.slabs import Slab
from tnpde.solver.algorithms.time.trajectory import MeshTrajectory, Trajectory
from tnpde.solver.api.green import Green, LearnedGreen
from tnpde.solver.api.methods import Galerkin, Prepared
from tnpde.solver.api.natural_gradient import NaturalGradient
from tnpde.solver.discretisation.fitted.families import Neural
from tnpde.solver.discretisation.tensor.levels import Tuning
from tnpde.solver.discretisation.tensor.linear import Solver
from tnpde.solver.learning.loop import History, Progress
from tnpde.solver.learning.natural import parts
from tnpde.solver.problems.conditions import Boundary, FaceField
from tnpde.solver.problems.nonlinearity import Nonlinearity
from tnpde.solver.problems.pde import PDE
from tnpde.solver.problems.terms import Part

_CPU = torch.device("cpu")


def _attributes(name: str, type_: type, names: str) -> Kind:
    """That of a class whose constructor reads what users write, and not what it keeps."""

    def build(**own: Any) -> Any:
        result: Any = object.__new__(type_)
        vars(result).update({name: own[name] for name in names.split()})
        return result

    return kind(name, type_, names)._replace(build=build)


def _history_parts(history: History) -> dict[str, Any]:
    own = {own.name: getattr(history, own.name) for own in fields(History) if own.name != "measure"}
    return own | {"error": history.error}


def _history(error: float, **own: Any) -> History:
    return History(**own, measure=lambda: error)


def _refinement(solver: Solver | None) -> Any:
    """What a solver has learned from its sources so far."""
    return solver and {
        "meshes": solver.spaces,
        "tuning": solver.hierarchy.tuning,
        "data_tol": solver.data_tol,
    }


def _green_parts(green: Green) -> dict[str, Any]:
    prepared = green.prepared
    own = {"pde": green.pde, "tol": green.tol, "method": green.method, "seed": prepared.seed}
    own |= {"values": green.bindings.numbers, "learned": _refinement(prepared.existing)}
    return own | {"model": getattr(green, "model", None)}


def _green(
    pde: PDE, tol: float, method: Any, seed: int, values: Any, learned: Any, model: Any
) -> Green:
    if model is None:
        green = Green(pde, tol, method, Bindings(values), _CPU, seed, None)
    else:
        green = LearnedGreen(Prepared(method, pde, tol, _CPU, seed), model, Bindings(values), None)
    if learned:
        green.prepared.solver().resume(learned["meshes"], learned["tuning"], learned["data_tol"])
    return green


def _trajectory_parts(own: Trajectory) -> dict[str, Any]:
    settings, rough = own.settings(), own.rough
    names = ("pde", "initial", "source", "t_end", "tol", "aim", "legs", "extra", "last")
    return {name: getattr(own, name) for name in names} | {
        "method": Galerkin(max_rank=settings.max_rank, time_limit=settings.deadline.seconds),
        "seed": settings.seed,
        "kernel": _refinement(own.kernel),
        "rough": rough and (rough.blur, rough.results),
    }


def _trajectory(
    method: Galerkin,
    seed: int,
    kernel: Any,
    rough: Any,
    aim: float,
    legs: Any,
    extra: Any,
    last: Any,
    **problem: Any,
) -> Trajectory:
    type_ = MeshTrajectory if isinstance(problem["pde"].domain, Mesh) else Trajectory
    own = type_(**problem, settings=partial(method.settings, _CPU, seed))
    own.aim, own.legs, own.extra, own.last = aim, legs, extra, last
    if kernel:
        own.kernel = own.settings().solver(own.pde.bound({}).altered(steady=False), own.tol)
        own.kernel.resume(kernel["meshes"], kernel["tuning"], kernel["data_tol"])
    if rough:
        own.rough = Successive(own.blurred, own.tol, AccuracyError("The data are rough."))
        own.rough.blur, own.rough.results = rough
    return own


KINDS = (
    kind("Part", Part, "field scale trial test"),
    kind("FaceField", FaceField, "field faces"),
    kind("Blurred", Blurred, "field blur"),
    _attributes("Boundary", Boundary, "fixed periodic values fluxes transfers"),
    _attributes(
        "PDE", PDE, "domain box parameters parts boundary nonlinearity sign oriented checked"
    ),
    kind("Nonlinearity", Nonlinearity, "expr"),
    kind("Elements", HpSpace, "partition interfaces"),
    kind("Modes", FourierSpace, "count fallback"),
    kind("Pieces", DiscontinuousSpace, "partition"),
    kind("Tuning", Tuning, "gain density"),
    kind("Neural", Neural, "width trained"),
    kind("Galerkin", Galerkin, "features max_rank groups time_limit"),
    kind(
        "NaturalGradient",
        NaturalGradient,
        "projection sampling step retraction samples model max_rank max_evaluations time_limit",
    ),
    kind("LeastSquares", parts.LeastSquares, "rip"),
    kind("Constant", parts.Constant, "size"),
    kind("Decreasing", parts.Decreasing, "size power"),
    kind("Mixed", parts.Mixed, "switch size power"),
    kind("Adaptive", parts.Adaptive, ""),
    kind("State", State, "time value log_error probe"),
    kind("Slab", Slab, "fine coarse log_rest meshes=spaces"),
    kind("Leg", TimeStep, "start end slab log_growth"),
    kind("Progress", Progress, "history state best waited"),
    Kind("History", (History,), _history_parts, _history),
    Kind("Green", (Green, LearnedGreen), _green_parts, _green),
    Kind("Trajectory", (Trajectory, MeshTrajectory), _trajectory_parts, _trajectory),
)
