"""Where a solution that was reached in steps may err: the dual weighted residual through time."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from tnpde.core.context import Context
from tnpde.core.fields.approximations import Approximations
from tnpde.core.fields.cross import Request
from tnpde.core.functions.expansion import Expansion, Reading
from tnpde.core.functions.separated import ZERO
from tnpde.core.linalg.exponential_sums import TimeRule
from tnpde.core.spaces import legendre
from tnpde.solver.algorithms.time.marching import TimeStep, on_step
from tnpde.solver.discretisation.tensor.readings import Dual
from tnpde.solver.discretisation.tensor.space_time import sliced
from tnpde.solver.discretisation.tensor.tensor_product import TensorProduct
from tnpde.solver.problems.equation import Problem

_DENSITY = 16  # times an octave, to which those of the adjoint are rounded where there is a drift


class StepEvidence:
    """The evidence for the solution at a ``time`` within the last of some steps from zero.

    A step may drop a part that is small in L2, and no later step knows of it. So the adjoint of
    the reading is followed back through them all, by the separable part of each step's operator,
    and paired with each residual and with what was rounded away between the steps.
    """

    def __init__(self, problem: Problem, steps: Sequence[TimeStep], time: float, context: Context):
        self.problem, self.steps, self.time, self.context = problem, steps, time, context

    def parts(self) -> dict[str, Any]:
        return {
            "companion": self.companion,
            "defect": self.defect,
            "peaks": lambda: self._initial.peaks,
        }

    def companion(self) -> Expansion:
        step = self.steps[-1]
        share = min((self.time - step.start.time) / (step.end - step.start.time), 1.0)
        return Expansion.of(self.problem.equation.box, sliced(step.slab.coarse, share))

    @cached_property
    def _initial(self) -> Approximations:
        pair = self.problem.initial, self.steps[0].start.value.to("cpu")
        return Approximations(self.problem.equation.box, [pair])

    def defect(self, reading: Reading, scale: float) -> Tensor:
        total = 0 * reading.points[:, 0]
        misfit = self._initial.misfit(reading)
        start = self.steps[0].start.value
        for step in self.steps:
            u, context = step.slab.fine, self.context.restarted()
            tol = min(max(u.error_estimate, 1e-12), 1e-3)
            local = on_step(self.problem, replace(step.start, value=ZERO), step.end)
            linear, source = TensorProduct(local.equation, tol, context), local.source
            linear.result_spaces = list(step.slab.spaces or linear.spaces)
            if local.equation.nonlinearity:
                linear, source = linear.linearised(local, u, tol, 1e-2, context)
            system = linear.hierarchy.levels(linear.result_spaces).fine
            separated = source.separated(Request.within(context, tol / 10))
            data = Approximations(
                self.problem.equation.box, [(source, separated), *linear.form.approximations]
            )
            misfit = max(misfit, data.misfit(reading))

            # The start enters as a load at the first instant, without any rounding.
            length, time = step.end - step.start.time, system.bases[-1]
            instant = time.values(system.like.new_zeros(1, 1)).T @ system.means[-1] / length
            entering = system.projected(start.over(range(u.box.dim)))
            entering = entering.mapped([*[None] * (u.box.dim - 1), instant])
            (part,) = time.partitions
            lags = max(self.time, step.end) - step.start.time - length * part.rule[0]
            rule, nodes = _rule(lags, not local.equation.has_advection)
            # In time, the adjoint interpolates its values at the nodes.
            tail = legendre.analysis(part).T.to(system.like)
            tail = system.like.new_tensor(nodes).T @ tail
            volume = [*system.load(separated).volume, entering]
            solution = system.projected(u.separated)
            dual = Dual(
                system, replace(reading, log_scale=reading.log_scale + math.log(length)), rule, tail
            )
            total, start = total + dual.of_residual(volume, solution).to(total), sliced(u, 1.0)
        return total.abs() + scale * misfit


def _rule(lags: np.ndarray, symmetric: bool) -> tuple[TimeRule, np.ndarray]:
    """Times at or near the lags, and the matrix that assigns one of them to each lag."""
    if symmetric:
        return TimeRule(lags, 0 * lags), np.eye(len(lags))
    rule = TimeRule.between(lags.min(), lags.max(), _DENSITY)
    nearest = abs(rule.values - lags[:, None]).argmin(1)
    return replace(rule, log_weights=0 * rule.values), np.eye(len(rule.values))[nearest]
