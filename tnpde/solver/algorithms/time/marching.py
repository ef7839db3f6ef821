"""Following a solution through steps of time, and its error with it."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tnpde.core.fields.field import Field
from tnpde.core.functions.function import Function
from tnpde.core.functions.separated import Separated
from tnpde.core.limits import AccuracyError
from tnpde.solver.algorithms.newton import ROUGH, Diverged
from tnpde.solver.algorithms.time.slabs import NewtonStep, Slab, Step, TooLong
from tnpde.solver.discretisation.tensor.settings import Settings
from tnpde.solver.problems.nonlinearity import blow_up
from tnpde.solver.problems.pde import PDE

_SHORTEST = 3e-4  # of a step that Newton's method rejects, against the time before it


@dataclass(frozen=True)
class State:
    """The solution at a time, the log of its absolute error, and the probe of errors."""

    time: float
    value: Separated
    log_error: float
    probe: Separated | None = None


@dataclass(frozen=True)
class TimeStep:
    """A step from a state. An error at its start grows by ``exp(log_growth)`` to its end."""

    start: State
    end: float
    slab: Slab
    log_growth: float

    def at(self, time: float) -> tuple[Separated, float, float]:
        """The solution, and the logs of this step's own error and of the one that it inherits."""
        share = (time - self.start.time) / (self.end - self.start.time)
        growth = max(self.log_growth, share * self.log_growth)
        return (*self.slab.at(min(share, 1.0)), self.start.log_error + growth)


class March:
    """The PDE and the source have numbers for their stray symbols, except for time."""

    def __init__(self, pde: PDE, source: Field, settings: Settings) -> None:
        self.pde, self.source, self.settings = pde, source, settings

    def step(
        self, state: State, end: float, tol: float, known: Slab | None = None
    ) -> tuple[TimeStep, State, float]:
        """One step, the state after it, and a length for the next."""
        box, settings = self.pde.box.during(state.time, end), self.settings
        pde = self.pde.bound({}, box).altered(initial=replace(state.value, error=0.0), steady=False)
        source = self.source.bound(box, {})
        start = known.fine if known else Function.of(box, state.value).with_estimate(0.0)
        # Below the rounding error of its start, a solution has no digits left to ask for.
        floor = state.value.log_norm + math.log(1e-14 / tol)
        if pde.nonlinearity:
            newton = NewtonStep(pde, source, settings, floor)
            result = newton.converged(start if known else start.with_estimate(1.0), tol)
            run = newton.run
        else:
            solver = settings.solver(pde, tol)
            solver.spaces = solver.hierarchy.start(tol, known.spaces) if known else solver.spaces
            run = Step(solver, source, floor, tol, settings.deadline, start)
            result = run.run()
        growth, probe = 0.0, state.probe
        if state.log_error > run.log_scale + math.log(tol / 1e4):
            growth, probe = run.growth(probe)
        leg = TimeStep(state, end, run.slab(result), growth)
        value, own, inherited = leg.at(end)
        value = value.rounded(tol / 20).trimmed(tol / 100)
        error = np.logaddexp.reduce([own, inherited, value.log_norm + math.log(tol / 10)])
        stretch = min(
            1.5 if pde.nonlinearity else 4.0, math.log(run.limit / 3) / math.log(run.fall + 0.1)
        )
        return leg, State(end, value, float(error), probe), (end - state.time) * stretch

    def legs(
        self, state: State, t_end: float, tol: float, plan: list[TimeStep] | None = None
    ) -> list[TimeStep]:
        """Steps from a state to ``t_end``, which share the tolerance. A rougher ``plan`` has found
        their lengths, and is where Newton's method starts."""
        legs: list[TimeStep] = []
        length = whole = t_end - state.time
        planned = {leg.start.time: leg for leg in plan or ()}
        while state.time < t_end:
            known = planned.pop(state.time, None)
            end = (
                known.end
                if known
                else t_end
                if state.time + 1.1 * length > t_end
                else state.time + length
            )
            share = (
                1.0
                if self.pde.nonlinearity and tol >= ROUGH
                else max((end - state.time) / whole, 0.1)
            )
            try:
                leg, state, length = self.step(
                    state, end, share * tol, known.slab if known else None
                )
            except (TooLong, Diverged):
                length = (end - state.time) / 3
                shortest = _SHORTEST * state.time if self.pde.nonlinearity else 0.0
                if length < max(shortest, 1e-14 * t_end):
                    raise AccuracyError.missed(math.inf, tol, blow_up(end), legs) from None
                continue
            except AccuracyError as error:
                cause = f"after t={state.time:.4g}, {error.cause}"
                raise error.missed(math.inf, tol, cause, legs) from None
            legs.append(leg)
            self.settings.report(
                math.exp(min(state.log_error - state.value.log_norm, 0))
                if not state.value.is_zero
                else 0.0
            )
        return legs
