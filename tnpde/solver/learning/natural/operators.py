"""Natural gradient descent on the models of solution operators.

A loss's rows at a fresh batch of points are the quadrature: their Jacobian gives the tangent
space in the loss's own norm, and a sample is a choice among the rows.
"""

from __future__ import annotations

import math
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tnpde.solver.learning.losses import Batch, Energy, Objective
from tnpde.solver.learning.natural.descent import Descent, Scheme
from tnpde.solver.learning.natural.explicit import Nonlinear, Pooled
from tnpde.solver.learning.natural.framework import Loss, Model, Quadratic, Tangent
from tnpde.solver.learning.natural.objectives import Misfit
from tnpde.solver.learning.optimisers import Linearisation


class _Rows(Nonlinear):
    """The model at the ``parameters``, seen through the rows of one batch. A point is the number
    of a row, and its value the residual there."""

    batch: Batch
    rows: Tensor
    shift: Tensor
    scale: float

    def __init__(self, steps: NaturalSteps) -> None:
        self.steps, self.box = steps, steps.model.box
        self.parameters = self.like = steps.snapshot()

    def tangent(self) -> Tangent:
        fresh, steps, objective = copy(self), self.steps, self.steps.objective
        steps.restore(self.parameters)
        energy = isinstance(objective.loss, Energy)
        fresh.batch = objective.norm_rows() if energy else objective.draw(rows_only=True)
        residuals, jacobian = steps.linearised(fresh.batch)
        fresh.scale, fresh.rows, fresh.shift = math.sqrt(len(jacobian)), jacobian, 0 * residuals
        tangent = Pooled(fresh, torch.arange(len(jacobian), device=jacobian.device))
        if energy:  # its gradient, as residuals that lie in the tangent space
            fresh.shift = jacobian @ tangent.natural(steps.gradient(objective.draw())) - residuals
        return tangent

    def jacobian(self, unit: Tensor) -> Tensor:
        return self.scale * self.rows[unit, None]

    def values(self, unit: Tensor) -> Tensor:
        self.steps.restore(self.parameters)
        return self.scale * (self.steps.residuals(self.batch) + self.shift)[unit, None]

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        return torch.from_numpy(rng.integers(len(self.rows), size=count)).to(self.like.device)


class _Squares(Loss):
    def at(self, model: Model, unit: Tensor) -> Quadratic:
        return Misfit(model.like.new_zeros(()))


class NaturalSteps(Linearisation):
    steps, every, patience = 200, 4, 10

    def __init__(self, objective: Objective, scheme: Scheme, seed: int) -> None:
        super().__init__(objective, energy=isinstance(objective.loss, Energy))
        self._descent = Descent(_Rows(self), _Squares(), scheme, seed)
        self.notes: dict[str, float] = {}

    def step(self) -> float:
        loss, model = self._descent.step(), self._descent.model
        assert isinstance(model, _Rows)
        self.restore(model.parameters)
        self.notes = self._descent.notes
        if isinstance(self.objective.loss, Energy):
            return self.objective.value(self.objective.draw())
        return 2 * loss

    def state(self) -> dict[str, Any]:
        descent = self._descent
        assert isinstance(descent.model, _Rows)
        return super().state() | {
            "cut": descent.model.cut,
            "number": descent.number,
            "draws": descent.rng.bit_generator.state,
        }

    def resume(self, state: dict[str, Any]) -> None:
        super().resume(state)
        descent, model = self._descent, _Rows(self)
        descent.model = model
        descent.number = state["number"]
        descent.rng.bit_generator.state = state["draws"]
        model.cut = state["cut"]
