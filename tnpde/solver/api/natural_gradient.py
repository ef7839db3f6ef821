"""``NaturalGradient``: the method that samples, for ``solve``, ``fit`` and ``train``."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from tnpde.core.context import Context, Deadline, Report
from tnpde.core.fields.cross import Request
from tnpde.core.fields.field import Field
from tnpde.core.functions.function import Function
from tnpde.core.functions.separated import Separated
from tnpde.core.limits import MAX_SAMPLES
from tnpde.core.spaces.box import Box
from tnpde.core.tensors.trees import Tree
from tnpde.solver.api.methods import LONG_LIMIT, check_limits
from tnpde.solver.discretisation.fem.box_space import resolved_on_box
from tnpde.solver.discretisation.fem.expansions import AffineProblem
from tnpde.solver.discretisation.fem.linear_solve import StationarySolve
from tnpde.solver.discretisation.fem.refinement import MeshSpaces, data_of
from tnpde.solver.learning.natural.descent import Scheme
from tnpde.solver.learning.natural.energy import EnergyFit
from tnpde.solver.learning.natural.framework import Model
from tnpde.solver.learning.natural.objectives import check_energy
from tnpde.solver.learning.natural.tensor_networks import TensorNetwork
from tnpde.solver.problems.equation import Equation
from tnpde.solver.problems.pde import PDE

_MESH_SHARE, _FIELD_SHARE = 1 / 3, 1 / 30  # of the tolerance: for a mesh, and for the fields' modes


@dataclass(frozen=True)
class NaturalGradient(Scheme):
    """Natural gradient descent with optimal sampling.

    Parameters
    ----------
    model : "train", "tree", nested lists of axes, or a model of ``tn.natural``
        The class to search. "tree" is the balanced one. In ``solve`` the axes are the parameters,
        and space is at the root. ``train`` has its own model.
    max_rank : int
    max_evaluations : int
        Of the target, in ``fit``.
    time_limit : float, optional
        Seconds after which a call gives up; by default 280.
    projection, sampling, step, retraction, samples
        The parts of a step, as in ``tn.natural.Scheme``.

    Examples
    --------
    >>> method = tn.NaturalGradient("tree", max_evaluations=20_000)
    >>> u = tn.fit(lambda p: p.sum(1).cos(), tn.Box([(0, 1)] * 4), tol=1e-3, method=method)
    """

    model: Any = "train"
    max_rank: int = 64
    max_evaluations: int = MAX_SAMPLES
    time_limit: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_limits(self.time_limit, max_rank=self.max_rank, max_evaluations=self.max_evaluations)
        if not (isinstance(self.model, Model | list | tuple) or self.model in ("train", "tree")):
            raise ValueError(
                f"model must be 'train', 'tree', nested lists of axes or a model of tn.natural, "
                f"not {self.model!r:.60}."
            )

    def deadline(self) -> Deadline:
        """The deadline of a call that starts now."""
        return Deadline(self.time_limit or LONG_LIMIT)

    def context(self, device: torch.device, seed: int) -> Context:
        """The context of a call that starts now."""
        return Context(device, seed, self.max_rank, self.deadline())

    def start(self, box: Box, device: torch.device) -> Model:
        """The model from which the descent starts."""
        model = self.model if isinstance(self.model, Model) else TensorNetwork(box, self.model)
        if model.box != box:
            raise ValueError(f"The model lives on {model.box}, but the domain is {box}.")
        if not isinstance(model, TensorNetwork):
            return model
        return model.with_tree(
            Tree(model.tree.shape, tuple(c.to(device) for c in model.tree.cores))
        )

    def prepare(
        self, pde: PDE, tol: float, device: torch.device, seed: int
    ) -> Callable[[Field, Report], Function]:
        """The solver for one PDE, as ``Method.prepare`` describes it."""
        check_energy(pde.equation)
        if len(pde.box.space) > 3:
            raise ValueError(
                f"NaturalGradient keeps space in one core, of up to 3 axes, but the box has "
                f"{len(pde.box.space)}. Use Galerkin()."
            )
        start = None
        if pde.parameters is not None:
            start = self.start(pde.parameters, device)
            if not isinstance(start, TensorNetwork):
                raise TypeError(f"solve takes a train or a tree as its model, not {start!r:.60}.")
        return partial(self._solve, pde.equation, start, tol, device, seed)

    def _solve(
        self,
        equation: Equation,
        start: Any,
        tol: float,
        device: torch.device,
        seed: int,
        source: Field,
        report: Report,
    ) -> Function:
        context = replace(self.context(device, seed), report=report)
        with context.deadline.enforced():
            if equation.mesh:
                stationary = StationarySolve(equation, source, tol, context, _MESH_SHARE)
                spaces = MeshSpaces.first(equation.mesh, data_of(equation, source), stationary.aim)
                floor, discrete = stationary.run(spaces).estimate.total, stationary.discrete
            else:
                discrete, floor = resolved_on_box(equation, source, tol, context)
            if start is None or not (discrete.loads or discrete.values):
                # With nothing to sample, one natural gradient step is the Galerkin solve.
                columns = discrete.solve(discrete.draw(1, np.random.default_rng(seed)))
                result = discrete.space.function(equation.box, columns, Separated.constant())
                return result.with_estimate(floor).to(device)
            affine = AffineProblem(discrete, Request.within(context, _FIELD_SHARE * tol))
        return EnergyFit(affine, start, self, floor, context).run(tol).to(device)
