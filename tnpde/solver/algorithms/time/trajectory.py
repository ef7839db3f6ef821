"""``Trajectory``: a solution in time, which refines itself for the times that it is asked at."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tnpde.core.fields.field import BlackBox, Field, separated_source
from tnpde.core.functions.function import Function
from tnpde.core.functions.separated import ZERO, Separated
from tnpde.core.limits import MIN_TOLERANCE, AccuracyError, RoughData
from tnpde.core.spaces.box import TIME
from tnpde.solver.algorithms.newton import ROUGH
from tnpde.solver.algorithms.rough import Successive, blurred, with_blurred_data
from tnpde.solver.algorithms.time.heat_kernel import Flow, TooLarge, flows
from tnpde.solver.algorithms.time.marching import March, State, TimeStep
from tnpde.solver.discretisation.fem.evolution import BlownUp, Vanished, evolved_on_mesh
from tnpde.solver.discretisation.tensor.linear import Solver
from tnpde.solver.discretisation.tensor.settings import Settings
from tnpde.solver.problems.pde import PDE

_DECAYED = (
    "the solution has decayed or cancelled there, or a growing mode has magnified the rounding "
    "errors of its earlier values. Loosen tol"
)


def _relative(log_error: float, value: Separated) -> float:
    return 0.0 if log_error == -math.inf else math.exp(min(log_error - value.log_norm, 700))


class Trajectory:
    """The solution of ``u_t + (the PDE's left side) = g`` for times from 0 to ``t_end``.

    ``settings`` gives each call its own time limit.
    """

    def __init__(
        self,
        pde: PDE,
        initial: Field,
        source: Field,
        t_end: float,
        tol: float,
        settings: Callable[[], Settings],
    ) -> None:
        self.pde, self.initial, self.source, self.t_end, self.tol = pde, initial, source, t_end, tol
        self.settings, self.aim = settings, max(0.7 * tol, MIN_TOLERANCE)
        self.legs: list[TimeStep] = []
        self.extra: list[TimeStep] = []  # steps to times that the legs do not serve
        self.kernel: Solver | None = None
        self.rough: Successive[Trajectory] | None = None
        self.last: tuple[float, Function] | None = None
        self.track: Callable[[Function, float], Function] = lambda function, time: function

    def _start(self, settings: Settings) -> State:
        value = self.initial.separated(settings.request(self.aim / 1e3))
        if (
            isinstance(self.initial, BlackBox)
            and value.is_zero
            and self.source.is_zero
            and not self.pde.boundary.has_data
        ):
            separated_source(self.initial, settings.request(self.aim / 1e3))  # raises
        if value.error > self.tol / 3:
            cause = (
                "the initial value is noisy, or has a jump or kink that does not follow the axes"
            )
            raise RoughData.missed(value.error, self.tol, f"{cause}. Smooth it or loosen tol")
        return State(0.0, value.single, value.log_norm + math.log(value.error + 1e-16))

    def run(self) -> Trajectory:
        """Follow the solution to the end."""
        try:
            return self._followed()
        except RoughData as failure:
            self.rough = Successive(self.blurred, self.tol, failure)
        self.value(self.t_end)
        return self

    def blurred(self, blur: float, tol: float) -> Trajectory:
        data = (
            with_blurred_data(self.pde, blur),
            blurred(self.initial, blur),
            blurred(self.source, blur),
        )
        result = Trajectory(*data, self.t_end, tol, lambda: self._call)
        result.legs = self.rough.results[-1].legs if self.rough and self.rough.results else []
        return result._followed()

    def _followed(self) -> Trajectory:
        settings, pde, fields = self.settings(), self.pde, [self.source, *self.pde.fields]
        if not pde.nonlinearity and not any(
            TIME in f.free_symbols or isinstance(f, BlackBox) for f in fields
        ):
            solver = settings.solver(pde.bound({}).altered(steady=False), self.tol)
            self.kernel = solver if flows(solver, self.source) else None
        if self._flowed(self.t_end, settings, lenient=True) is None:
            self._march(settings)
        return self

    def _flowed(self, time: float, settings: Settings, lenient: bool = False) -> Function | None:
        if self.kernel is None:
            return None
        start = self._start(settings).value
        floor = (
            start.log_norm + math.log(max(1e-13, 10 * start.error) / self.tol)
            if lenient
            else -math.inf
        )
        flow = Flow(
            self.kernel,
            self.source,
            start,
            time,
            min(floor, start.log_norm),
            self.tol,
            settings.deadline,
            settings.report,
        )
        try:
            return flow.run()
        except TooLarge:
            self.kernel = None
            return None
        except AccuracyError as error:
            decayed = flow.log_scale < start.log_norm + math.log(1e-13 / self.tol)
            estimate = error.best.error_estimate if error.best else math.inf
            cause = f"at t={time:g}, {_DECAYED if decayed else error.cause}"
            raise error.missed(estimate, self.tol, cause, self if lenient else error.best) from None

    def _march(self, settings: Settings) -> None:
        march = March(self.pde, self.source, settings)
        start = self._start(settings)
        plan = self.legs
        try:
            if self.pde.nonlinearity and not plan and self.aim < ROUGH:
                plan = march.legs(start, self.t_end, ROUGH)
            self.legs, self.extra = march.legs(start, self.t_end, self.aim, plan), []
        except AccuracyError as error:
            reached = error.best[-1].end if error.best else 0.0
            best = Trajectory(self.pde, self.initial, self.source, reached, self.tol, self.settings)
            best.legs = error.best or []
            raise error.missed(math.inf, self.tol, error.cause, best) from None

    def at(self, time: Any) -> Function:
        """The solution at a time, to relative L2 error ``tol``, or ``AccuracyError``."""
        if isinstance(time, str) or not hasattr(time, "__float__") or np.ndim(time):
            raise TypeError(f"A time is one number, not {time!r:.60}.")
        if not 0 <= float(time) <= self.t_end * (1 + 1e-7):
            raise ValueError(
                f"t={float(time)} lies outside the trajectory's span (0, {self.t_end})."
            )
        return self.track(self.value(time := min(float(time), self.t_end)), time)

    def value(self, time: float) -> Function:
        if self.last is None or self.last[0] != time:
            settings = self._call = self.settings()
            if self.rough is not None:
                result = self.rough.value(lambda own: own.value(time))
            elif time == 0:
                result = Function.of(self.pde.box, self._start(settings).value).to(settings.device)
            else:
                result = self._flowed(time, settings) or self._stepped(time, settings)
            self.last = time, result
        return self.last[1]

    def _stepped(self, time: float, settings: Settings) -> Function:
        if not self.legs:
            self._march(settings)
        best = Function.of(self.pde.box, replace(ZERO, error=math.inf))
        aim = self.aim
        tol = self.tol
        for _ in range(6):
            covering = [
                leg for leg in (*self.legs, *self.extra) if leg.start.time < time <= leg.end
            ]
            found = [(*leg.at(time), leg) for leg in covering]
            value, own, inherited, leg = min(found, key=lambda entry: np.logaddexp(*entry[1:3]))
            own, inherited = _relative(own, value), _relative(inherited, value)
            if own + inherited < best.error_estimate:
                best = Function.of(self.pde.box, replace(value, error=own + inherited))
            if best.error_estimate <= tol:
                return best
            try:
                if inherited > tol / 2:
                    if (aim := self.aim * tol / inherited / 5) < MIN_TOLERANCE:
                        break
                    self.aim = aim
                    self._march(settings)
                    continue
                aim = aim * (tol / own / 4 if leg.end == time else 0.5)
                if aim < MIN_TOLERANCE:
                    break
                self.extra = self.extra[-16:] + March(self.pde, self.source, settings).legs(
                    leg.start, time, aim
                )
            except AccuracyError as error:
                raise AccuracyError.missed(best.error_estimate, tol, error.cause, best) from None
        raise AccuracyError.missed(best.error_estimate, tol, f"at t={time:g}, {_DECAYED}", best)

    def __repr__(self) -> str:
        how = (
            "by the heat kernel"
            if self.kernel
            else f"in {len(self.legs)} step{'s' * (len(self.legs) != 1)}"
        )
        return f"Trajectory({self.pde}, t up to {self.t_end:g}, {how}, tol={self.tol:g})"


class MeshTrajectory(Trajectory):
    """On a mesh. Each time gets its own steps and its own refinement of the mesh."""

    def run(self) -> Trajectory:
        try:
            self.value(self.t_end)
        except Vanished:
            pass  # earlier times are still to be had
        except BlownUp as error:
            self.t_end, error.best = error.best, self
            raise
        return self

    def value(self, time: float) -> Function:
        if self.last is None or self.last[0] != time:
            own, problem = self.settings(), (self.pde, self.initial, self.source)
            result = evolved_on_mesh(*problem, time, self.tol, own.seed, own.deadline, own.report)
            self.last = time, result.to(own.device)
        return self.last[1]

    def __repr__(self) -> str:
        return f"Trajectory({self.pde}, t up to {self.t_end:g}, tol={self.tol:g})"
