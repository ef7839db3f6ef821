"""Training a DecGreenNet-TT by linear algebra: alternating solves for its heads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tnpde.core.adapt import Convergence
from tnpde.core.context import Context
from tnpde.core.fields.field import Field
from tnpde.core.functions.separated import ZERO
from tnpde.core.kernels.low_rank import DecGreenNetTT
from tnpde.core.kernels.neural_train import NeuralTrain
from tnpde.core.limits import check_tol
from tnpde.core.spaces.grids import Grid, gauss_rule
from tnpde.core.spaces.networks import Perceptron
from tnpde.core.spaces.partition import CONSTANT, Partition, integrating, union
from tnpde.core.tensors.mpo import bilinear
from tnpde.core.tensors.norms import log_norm
from tnpde.core.tensors.rounding import rounded, rounded_sum
from tnpde.core.tensors.train import Train, on_mode
from tnpde.solver.discretisation.fitted.families import Neural
from tnpde.solver.discretisation.fitted.refit import (
    Refit,
    error_against,
    reference_solution,
    unsuitable,
)
from tnpde.solver.discretisation.tensor.system import System
from tnpde.solver.discretisation.tensor.tensor_product import TensorProduct
from tnpde.solver.problems.equation import Equation


@dataclass(frozen=True)
class Alternating:
    """Galerkin solves for the heads of a train trunk, core by core.

    For a symmetric operator they minimise the Dirichlet energy exactly. Each step trains the
    hidden layers, solves for the heads, and then sets the branch and its grid to those that are
    best for that trunk. The loss is the largest relative L2 error over the sources.

    Parameters
    ----------
    tol : float, optional
        The error to aim for: by default 1e-6, 1e-4 with groups of axes, and 1e-3 in float32.
    hidden : bool
        Whether the hidden layers are trained.

    Examples
    --------
    >>> pde, method = tn.PDE(tn.Box([(0, 1)])), tn.Training(tn.Alternating(1e-3))
    >>> bool(tn.train(tn.DecGreenNetTT(pde), pde, [1], method=method).error < 1e-3)
    True
    """

    tol: float | None = None
    hidden: bool = True

    def __post_init__(self) -> None:
        if self.tol is not None:
            check_tol(self.tol)

    def aim(self, model: DecGreenNetTT) -> float:
        """The tolerance for a model."""
        single = len(model.trunk.groups) == model.box.dim
        return self.tol or max(1e-6 if single else 1e-4, 10 * least_tol(model))


def least_tol(model: DecGreenNetTT) -> float:
    return 1e-4 if model.like.dtype == torch.float32 else 0.0


def why_not(model: Any, equation: Equation, data: Any) -> str | None:
    """Why alternating solves cannot train this model, if they cannot."""
    if not isinstance(model, DecGreenNetTT) or model.dense_trunk or model.boundary != "exact":
        return "Alternating solves need a DecGreenNetTT with a train trunk and boundary='exact'."
    if data:
        return "Alternating solves do not use measured data. Use GaussNewton or a torch optimiser."
    return unsuitable(equation, model.trunk.groups)


class HeadSteps:
    steps, every, patience = 5, 1, 1

    def __init__(
        self,
        model: DecGreenNetTT,
        solver: TensorProduct,
        sources: Sequence[Field],
        options: Alternating,
        context: Context,
    ) -> None:
        self.model = model
        self.sources = sources
        self.options = options
        self.deadline = context.deadline
        self.tol, self.groups = options.aim(model), model.trunk.groups
        self.references, causes = zip(
            *(reference_solution(solver, f, self.tol, context) for f in sources), strict=True
        )
        self.cause = max(causes)  # what kept a reference solution from its tolerance
        if all(reference.separated.is_zero for reference in self.references):
            raise ValueError(
                "Every source and all boundary data are zero, so there is nothing to learn."
            )
        self.refit = Refit(solver, sources, self.references, self.groups, context)
        self.aim, self.error, self.finished = self.tol / 8, math.inf, False
        self._convergence = Convergence()

    def validate(self) -> float:
        return self.error

    def snapshot(self) -> Any:
        model = self.model
        return model.trunk, model.branch, model.grid, model.bias, model.source_tol, self.error

    def restore(self, state: Any) -> None:
        model = self.model
        model.trunk, model.branch, model.grid, model.bias, model.source_tol, self.error = state

    def step(self) -> float:
        model, refit, like = self.model, self.refit, self.model.like
        fixed = model.fixed_widths or model.architecture.activation != "tanh"
        starts = [network.frozen().on_cpu() if fixed else None for network in model.trunk.networks]
        family = Neural(starts[0].size - 1 if starts[0] else None, self.options.hidden)
        features = refit.features(family, starts, self.aim, self.deadline)
        system, maps = refit.system(features, self.aim)
        span, log_scale = self._span(refit.solutions(system, self.aim / 4, self.deadline))
        trunk, to_branch, bias = _projection(system, span, log_scale)

        heads = list(map(on_mode, maps, trunk))
        branch = [refit.solver.equation.sign * torch.tensordot(to_branch, heads[0], 1), *heads[1:]]
        networks: list[Perceptron] = features  # type: ignore[assignment]
        model.install(
            NeuralTrain(self.groups, networks, heads, log_scale).to(like),
            NeuralTrain(self.groups, networks, branch, -log_scale).to(like),
            self._grid(networks),
            bias.to(like) if refit.solver.equation.boundary.has_data else None,
        )
        model.source_tol = min(self.aim / 10, 10 * max(1e-9, *(s.error for s in refit.sources)))
        pairs = zip(self.sources, self.references, strict=True)
        self.error = max(error_against(model.function(f), u, self.tol) for f, u in pairs)
        self._convergence.record(self.error)
        frozen = fixed and not self.options.hidden
        self.finished = (
            self.error <= self.tol / 2
            or self._convergence.stalled(1)
            or frozen
            or self.deadline.passed
        )
        self.aim *= max(self.tol / self.error / 8, 1e-2)
        return self.error

    def _span(self, solutions: Sequence[Train]) -> tuple[list[Tensor], float]:
        """Orthonormal functions that span the solutions, as cores with an open leg in front; and
        the log of a typical norm."""
        norms = [log_norm(train) for train in solutions]
        legs = torch.diag(solutions[0].log_weights.new_ones(len(solutions)))[:, None, None, :, None]
        mirrored = [  # with the leg last, rounding leaves the other cores orthonormal
            Train((leg, *train.cores), train.log_weights - norm).mirrored()
            for train, norm, leg in zip(solutions, norms, legs, strict=True)
        ]
        tol, (rank, inner) = self.aim / 4 / math.sqrt(len(solutions)), self.model.rank_limits
        cores = rounded(rounded_sum(mirrored, tol / 2), tol).plain()[0]
        if rank or inner:
            limits = [inner or self.refit.context.rank_limit] * (len(cores) - 2) + [
                rank or len(solutions)
            ]
            cores = rounded(Train.of(cores), tol, limits).plain()[0]
        return [core.transpose(0, 2) for core in cores[-2::-1]], float(np.median(norms))

    def _grid(self, networks: Sequence[Perceptron]) -> Grid:
        """A grid that integrates the branch against the sources, with room for their relatives."""
        data: dict[int, Partition] = {}
        for source in self.refit.sources:
            for axis, part in zip(source.axes, source.partitions, strict=True):
                data[axis] = union(data.get(axis, part), part)

        def rule(axis: int, partition: Partition) -> Partition:
            return integrating(
                partition, data.get(axis, CONSTANT).with_degrees(lambda p: p + 8 + p // 4)
            )

        sites = zip(self.groups, networks, strict=True)
        return Grid(
            self.model.box,
            self.groups,
            tuple(gauss_rule(*map(rule, g, n.partitions)) for g, n in sites),
        )


def _projection(
    system: System, span: list[Tensor], log_scale: float
) -> tuple[list[Tensor], Tensor, Tensor]:
    """The trunk's cores, the matrix ``M`` of the branch ``H = M F``, and the bias, for which the
    model is the Galerkin projection onto the span. That is quasi-optimal for any source.

    With Dirichlet data, their lift is one more function of the trunk, and its code is one.
    """
    rank, (fluxes, lift) = len(span[0]), system.load(ZERO)
    eye = torch.diag(span[0].new_ones(rank + (lift is not None)))
    trunk = system.padded(Train.of(span)).plain()[0]
    if lift is not None:
        cores, log_lift = lift.plain()
        parts = [
            Train.of([eye[None, :, :rank], *trunk]),
            Train.of([eye[None, :, rank:], *cores], log_lift - log_scale),
        ]
        (leg, first, *rest), log_sum = rounded(Train.stack(parts).mirrored()).mirrored().plain()
        trunk = [torch.tensordot(leg[0], first, 1) * math.exp(log_sum), *rest]
    matrix, log = bilinear(system.operator, trunk)
    inverse = 0 * eye
    inverse[:rank, :rank] = torch.linalg.inv(matrix[:rank, :rank]) * (-log).exp()
    right = 0 * eye[0]
    for flux in fluxes:
        cores, log_flux = system.padded(flux).plain()
        right = right + _against(trunk, cores) * math.exp(log_flux - log_scale)
    if lift is None:
        return trunk, inverse, inverse @ right
    return trunk, inverse, inverse @ (right - matrix[:, rank] * log.exp()) + eye[rank]


def _against(trunk: Sequence[Tensor], cores: Sequence[Tensor]) -> Tensor:
    """The inner products of the trunk's functions with a train. Both have orthogonal cores."""
    tail = trunk[0].new_ones(1, 1)
    for a, b in zip(trunk[::-1], cores[::-1], strict=True):
        tail = (a @ tail).flatten(1) @ b.flatten(1).T
    return tail[:, 0]
