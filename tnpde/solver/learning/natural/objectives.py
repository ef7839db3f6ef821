"""The losses: a squared distance, and the Dirichlet energy sampled in space and parameters."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tnpde.core.fields.field import Field, as_field
from tnpde.core.spaces.box import Box
from tnpde.solver.learning.natural.framework import Loss, Model, Quadratic
from tnpde.solver.problems.equation import Equation
from tnpde.solver.problems.pde import PDE


@dataclass
class Misfit(Quadratic):
    """Half the squared distance from ``targets`` ``(N, m)``."""

    targets: Tensor

    def gradient(self, values: Tensor) -> Tensor:
        return values - self.targets

    def integrand(self, values: Tensor) -> Tensor:
        return self.gradient(values).square().sum(1) / 2

    def curvature(self, change: Tensor) -> Tensor:
        return change.square().sum(1)


@dataclass
class Form(Quadratic):
    """``½ vᵀ A v - fᵀ v``, with the ``matrices`` ``Σ_k weights[:, k] matrices[k]``."""

    weights: Tensor
    matrices: Tensor
    loads: Tensor

    def _applied(self, values: Tensor) -> Tensor:
        rows = max(1, 2**20 // self.matrices[:, 0].numel())
        pairs = zip(self.weights.split(rows), values.split(rows), strict=True)
        flat = self.matrices.mT.flatten(0, 1)
        return torch.cat([(w[:, :, None] * v[:, None]).flatten(1) @ flat for w, v in pairs])

    def gradient(self, values: Tensor) -> Tensor:
        return self._applied(values) - self.loads

    def integrand(self, values: Tensor) -> Tensor:
        return ((self._applied(values) / 2 - self.loads) * values).sum(1)

    def curvature(self, change: Tensor) -> Tensor:
        return (self._applied(change) * change).sum(1)


class Distance(Loss):
    """The loss ``½ ‖target - v‖²`` in L2.

    Parameters
    ----------
    target : field
    domain : Box or Parameters

    Attributes
    ----------
    evaluations : int
        The number of points at which the target was evaluated.

    Examples
    --------
    >>> line = tn.Box([(0, 1)])
    >>> loss = tn.natural.Distance(sp.exp(line.x[0]), line)
    """

    def __init__(self, target: Any, domain: Box) -> None:
        self.field: Field = as_field(target, domain, "The target")
        self.evaluations = 0

    def at(self, model: Model, unit: Tensor) -> Quadratic:
        self.evaluations += len(unit)
        return Misfit(self.field.at(unit)[:, None])


def check_energy(equation: Equation) -> None:
    if equation.nonlinearity or equation.has_advection:
        raise ValueError(
            "The Dirichlet energy needs a symmetric linear operator, without advection."
        )


class DirichletEnergy(Loss):
    """The loss ``½ ∇vᵀ A ∇v + ½ c v² - g v``, averaged over a box and its parameters.

    It takes a model with ``inner="h1"``.

    Parameters
    ----------
    pde : PDE
    source : field

    Raises
    ------
    ValueError
        Unless the operator is symmetric and linear, with u = 0 on all faces of a box.

    Examples
    --------
    >>> tn.natural.DirichletEnergy(tn.PDE(tn.Box([(0, 1)]), diffusion=2), 1).smoothness
    2.0
    """

    def __init__(self, pde: PDE, source: Any) -> None:
        self.equation = equation = pde.equation.bound({})
        check_energy(equation)
        if equation.mesh or len(equation.boundary.zero_faces) < 2 * pde.domain.dim:
            raise ValueError("DirichletEnergy needs a box with u = 0 on all of its faces.")
        self.source = as_field(source, pde.box, "The source")
        points = pde.box.to_unit(pde.box.sample(256), pde.box.sample(1))
        self.smoothness = max(
            float((p.scale * p.field.at(points)).max()) for p in equation.terms if p.test
        )

    def at(self, model: Model, unit: Tensor) -> Quadratic:
        parts, size = self.equation.terms, 1 + len(self.equation.box.space)
        if model.values(unit[:1]).shape[1] != size:
            raise ValueError("DirichletEnergy needs a model with inner='h1' on the PDE's box.")
        matrices, loads = unit.new_zeros(len(parts), size, size), unit.new_zeros(len(unit), size)
        for matrix, (_, scale, trial, test) in zip(matrices, parts, strict=True):
            matrix[1 + test[0] if test else 0, 1 + trial[0] if trial else 0] = scale
        loads[:, 0] = self.equation.sign * self.source.at(unit)
        return Form(torch.stack([part.field.at(unit) for part in parts], 1), matrices, loads)
