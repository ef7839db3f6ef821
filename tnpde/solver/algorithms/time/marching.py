"""Following a solution through steps of time, and its error with it."""

import math
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from tnpde.core.context import Context
from tnpde.core.functions.function import Function
from tnpde.core.functions.separated import Separated
from tnpde.core.limits import MIN_TOLERANCE, AccuracyError
from tnpde.core.linalg.local_solver import TooSlow
from tnpde.solver.algorithms.newton import Diverged, Newton
from tnpde.solver.algorithms.time.lost_waves import log_lost
from tnpde.solver.discretisation.protocol import ROUGH
from tnpde.solver.discretisation.tensor.space_time import Slab, SpaceTime, TooLong
from tnpde.solver.problems.equation import Problem
from tnpde.solver.problems.nonlinearity import blow_up

_CREEP = 1.15  # the growth of steps that a drift has shortened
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


def on_step(problem: Problem, state: State, end: float) -> Problem:
    """The problem on the box of one step, which starts from a state."""
    problem = problem.bound({}, problem.equation.box.during(state.time, end))
    initial = replace(state.value, error=0.0)
    return replace(problem, equation=replace(problem.equation, initial=initial, stationary=False))


def _gains(steps: list[TimeStep]) -> dict[float, float]:
    """For the end of each step, by how much the later ones magnify a relative error, up to 30."""
    gains, log = {}, 0.0
    for step in reversed(steps):
        gains[step.end] = math.exp(min(max(log, 0.0), math.log(30)))
        fall = step.start.value.log_norm - step.at(step.end)[0].log_norm
        log += step.log_growth + (fall if math.isfinite(fall) else 0.0)
    return gains


class March:
    """Steps of a problem that has numbers for its free symbols, except for time."""

    def __init__(self, problem: Problem, context: Context) -> None:
        self.problem, self.equation, self.context = problem, problem.equation, context

    def step(
        self, state: State, end: float, tol: float, known: Slab | None = None
    ) -> tuple[TimeStep, State, float]:
        """One step, the state after it, and a length for the next."""
        problem, context = on_step(self.problem, state, end), self.context.quiet
        equation = problem.equation
        start = known.fine if known else Function.of(equation.box, state.value).with_estimate(0.0)
        start = start.to(context.device)
        # Below the rounding error of its start, a solution has no digits left to ask for.
        slab = SpaceTime(equation, tol, context, state.value.log_norm + math.log(1e-14 / tol))
        if equation.nonlinearity:
            newton = Newton(slab, problem.source, context)
            result = newton.converged(start if known else start.with_estimate(1.0), tol)
            slab = cast(SpaceTime, newton.linear)
        else:
            slab.spaces = slab.hierarchy.start(tol, known.spaces) if known else slab.spaces
            result = slab.solve(problem.source, tol, context, start)
        run = slab.step
        if log_lost(equation, state.value, run.slab(result)) > run.log_scale + math.log(tol):
            raise TooLong
        growth, probe = 0.0, state.probe
        if state.log_error > run.log_scale + math.log(tol / 1e4):
            growth, probe = run.growth(probe)
        step = TimeStep(state, end, run.slab(result), growth)
        value, local, inherited = step.at(end)
        value = value.rounded(tol / 20).trimmed(tol / 100)
        error = np.logaddexp.reduce([local, inherited, value.log_norm + math.log(tol / 10)])
        stretch = min(
            1.5 if equation.nonlinearity else 4.0,
            math.log(run.limit / 3) / math.log(run.fall + 0.1),
        )
        return step, State(end, value, float(error), probe), (end - state.time) * stretch

    def steps(
        self, state: State, t_end: float, tol: float, plan: list[TimeStep] | None = None
    ) -> list[TimeStep]:
        """Steps from a state to ``t_end``, which share the tolerance. A rougher ``plan`` has found
        their lengths, and is where Newton's method starts."""
        steps: list[TimeStep] = []
        length = whole = t_end - state.time
        longest = math.inf  # that a drift allows
        planned, gains = {step.start.time: step for step in plan or ()}, _gains(plan or [])
        while state.time < t_end:
            known = planned.pop(state.time, None)
            end = t_end if state.time + 1.1 * length > t_end else state.time + length
            end = known.end if known else end
            share = (
                1.0
                if self.equation.nonlinearity and tol >= ROUGH
                else max((end - state.time) / whole, 0.1)
            )
            share /= gains[end] if known and tol > 1e3 * MIN_TOLERANCE else 1.0
            try:
                step, state, length = self.step(
                    state, end, share * tol, known.slab if known else None
                )
            except (TooLong, TooSlow, Diverged) as rejection:
                length = (end - state.time) / 3
                longest = length if isinstance(rejection, TooSlow) else longest
                shortest = _SHORTEST * state.time if self.equation.nonlinearity else 0.0
                if length < max(shortest, 1e-14 * t_end):
                    raise AccuracyError.missed(math.inf, tol, blow_up(end), steps) from None
                continue
            except AccuracyError as error:
                cause = (
                    f"in step {len(steps) + 1}, from t={state.time:.4g} to {end:.4g}, {error.cause}"
                )
                raise error.missed(math.inf, tol, cause, steps) from None
            steps.append(step)
            longest *= _CREEP
            length = min(length, longest)
            self.context.report(
                math.exp(min(state.log_error - state.value.log_norm, 0))
                if not state.value.is_zero
                else 0.0
            )
        return steps
