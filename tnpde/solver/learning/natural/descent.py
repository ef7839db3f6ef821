"""Natural gradient descent: one step, from its parts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from tnpde.core.limits import MAX_SAMPLES
from tnpde.solver.learning import loop
from tnpde.solver.learning.natural import parts, samples
from tnpde.solver.learning.natural.framework import Loss, Model, Tangent
from tnpde.solver.learning.natural.parts import Line, Projection, Retraction, StepRule
from tnpde.solver.learning.natural.samples import Sample, Sampling

_NAMED: dict[str, dict[str, Any]] = {
    "projection": {
        "sgd": parts.Euclidean(),
        "quasi": Projection(),
        "least-squares": parts.LeastSquares(),
    },
    "sampling": {"optimal": samples.optimal, "plain": samples.plain},
    "step": {
        "constant": parts.Constant(),
        "decreasing": parts.Decreasing(),
        "mixed": parts.Mixed(),
        "adaptive": parts.Adaptive(),
    },
    "retraction": {},
}


_AS_IT_COMES = parts.LeastSquares(rip=None)


def _default_retraction(tangent: Tangent, direction: Tensor) -> Model:
    return tangent.moved(direction)


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """The parts of a step. Each is given by name, or as an object of ``tn.natural`` or your own.

    Parameters
    ----------
    projection : {"least-squares", "quasi", "sgd"} or Projection
        The default is least squares on the sample as it comes.
    sampling : {"optimal", "plain"} or callable
    step : {"adaptive", "constant", "decreasing", "mixed"} or callable
    retraction : callable
        By default the class's own: parameters are updated, and a network is cut to its ranks.
    samples : int, optional
        Points a step; by default five times the dimension of the tangent space.

    Examples
    --------
    >>> tn.natural.Scheme(projection="quasi", step="mixed", samples=7).samples
    7
    """

    projection: str | Projection = _AS_IT_COMES
    sampling: str | Sampling = "optimal"
    step: str | StepRule = "adaptive"
    retraction: Retraction | None = None
    samples: int | None = None

    def __post_init__(self) -> None:
        for name in _NAMED:
            self.part(name)
        whole = isinstance(self.samples, int | np.integer) and 1 <= self.samples <= MAX_SAMPLES
        if not (self.samples is None or whole):
            raise ValueError(
                f"samples must be an integer from 1 to {MAX_SAMPLES:,}, not {self.samples!r}."
            )

    def part(self, name: str) -> Any:
        """The object for "projection", "sampling", "step" or "retraction"."""
        value, named = getattr(self, name), _NAMED[name]
        if name == "retraction" and value is None:
            return _default_retraction
        if isinstance(value, str) and value in named:
            return named[value]
        fits = isinstance(value, Projection) if name == "projection" else callable(value)
        if not fits or isinstance(value, type):
            choices = f"one of {list(named)} or " * bool(named)
            raise ValueError(
                f"{name} must be {choices}an instance of such a part, not {value!r:.60}."
            )
        return value


class Descent:
    """Natural gradient descent on a loss, over a model's class.

    Parameters
    ----------
    model : Model
        The start.
    loss : Loss
    method : Scheme, optional
    seed : int

    Attributes
    ----------
    model : Model
        The present iterate.
    notes : dict
        The last step's diagnostics, which a history records.

    Examples
    --------
    >>> line = tn.Box([(0, 1)])
    >>> loss = tn.natural.Distance(line.x[0] ** 2, line)
    >>> descent = tn.natural.Descent(tn.natural.Linear(line, degree=2), loss)
    >>> history = descent.run(3)
    >>> round(descent.model([[0.5]]).item(), 6)
    0.25
    """

    steps, every, patience, finished = 1000, 10, 30, False

    def __init__(
        self, model: Model, loss: Loss, method: Scheme | None = None, seed: Any = 0
    ) -> None:
        self.model, self.loss, self.scheme = model, loss, method or Scheme()
        self.rng, self.number = np.random.default_rng(seed), 0
        self.notes: dict[str, float] = {}
        self._held_out: Any = None

    def sample(self, tangent: Tangent) -> Sample:
        """The points of the next step."""
        draw = self.scheme.part("sampling")
        count = self.scheme.samples or min(5 * tangent.dimension + 20, MAX_SAMPLES)
        return self.scheme.part("projection").sample(lambda n: draw(tangent, n, self.rng), count)

    def step(self) -> float:
        """Take one step, and return its sampled loss."""
        self.number += 1
        tangent, part = self.model.tangent(), self.scheme.part
        sample = self.sample(tangent)
        line = Line(self.number, tangent, sample, self.loss, part("projection"), part("retraction"))
        size = part("step")(line) if math.isfinite(line.slope) else 0.0
        self.model = line.model(size) if size else self.model
        if "best" in vars(line):  # a rule that has looked along the line
            self.model = self.model.adapted(size / line.best if size else 0.0)
        self.notes = {
            "christoffel": float((sample.weights * sample.christoffel).max()) * len(sample),
            "lowest_eigenvalue": tangent.eigenvalues[0],
            "highest_eigenvalue": tangent.eigenvalues[1],
            "rip": sample.rip,
            "step": size,
            "descent": line.slope * size,
            "dimension": tangent.dimension,
            "samples": len(sample),
        }
        return line.loss

    def validate(self) -> float:
        """The loss on 4,096 plain points that no step has seen."""
        if self._held_out is None:
            points = self.model.draw(4096, self.rng.spawn(1)[0])
            self._held_out = points, self.loss.at(self.model, points)
        points, local = self._held_out
        return float(local.integrand(self.model.values(points)).mean())

    def snapshot(self) -> Model:
        """The state to ``restore``, which is the model."""
        return self.model

    def restore(self, state: Model) -> None:
        """Go back to a snapshot."""
        self.model = state

    def run(
        self,
        steps: int | None = None,
        callbacks: Sequence[loop.Callback] = (),
        progress: bool | None = None,
    ) -> loop.History:
        """Take many steps, and leave ``model`` at its best validation.

        Parameters
        ----------
        steps : int, optional
        callbacks : list of callables
            Each is given the history after every step, and stops the descent by returning true.
        progress : bool, optional

        Returns
        -------
        History
        """
        return loop.run(self, steps, steps, callbacks, progress)
