"""The sum of one-axis operators that is nearest to a weak form."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch

from tnpde.core.functions.separated import Separated, add
from tnpde.core.spaces.laws import quantiles
from tnpde.core.spaces.partition import Partition
from tnpde.core.spaces.search import scatter
from tnpde.core.tensors.train import Train
from tnpde.solver.problems.weak_form import (
    Factor,
    WeakForm,
    WeakTerm,
    additive_part,
    normalised_coefficient,
)

_SAMPLES = 128  # of the other axes, for a geometric mean


@dataclass(eq=False)
class AxisForm:
    """One axis's operator, and the weight with which it enters the operators of the others.

    Axes for which these agree, and the boundary conditions too, share one object.
    """

    terms: list[WeakTerm] = field(default_factory=list)
    weight: WeakTerm | None = None

    @property
    def scale(self) -> float:
        """About the size of the diffusion."""
        return sum(abs(term.weight) for term in self.terms if term.factors[0].test)

    @property
    def nodes(self) -> np.ndarray:
        """Rising points of the unit interval, which crowd where the coefficients have detail."""
        rules = (c.partitions[0].rule[0] for _, c, _ in self.terms if c is not None)
        return np.unique(np.concatenate([np.linspace(0, 1, 33), *rules]))

    def coefficient(self, trial: int, test: int, x: np.ndarray, order: int = 0) -> np.ndarray:
        """The summed coefficient of the terms with these derivatives, or its slope, at points."""
        values, points = np.zeros(len(x)), torch.from_numpy(x[:, None])
        for weight, function, (factor,) in self.terms:
            if factor[1:] != (trial, test, None):
                continue
            if function is None:
                values += weight * (not order)
            else:
                values += weight * (function.derivative(0) if order else function)(points).numpy()
        return values

    def extremes(self, trial: int, test: int) -> tuple[float, float]:
        """About the least and the greatest of that coefficient."""
        values = self.coefficient(trial, test, self.nodes)
        return float(values.min()), float(values.max())

    @cached_property
    def potential(self) -> tuple[np.ndarray, np.ndarray]:
        """At the ``nodes``, the diffusion ``a``, and the reaction ``c + b²/4a - b'/2`` that is left
        when the Liouville transform has removed the advection ``b``."""
        x = self.nodes
        diffusion = self.coefficient(1, 1, x)
        diffusion = diffusion.clip(min=1e-16 * diffusion.max() + 1e-300)
        drift = self.coefficient(1, 0, x) ** 2 / (4 * diffusion) - self.coefficient(1, 0, x, 1) / 2
        return diffusion, self.coefficient(0, 0, x) + drift


def _geometric_means(function: Separated) -> tuple[dict[int, Separated], float]:
    """Those of a positive function over all its axes but one, as step functions, and over all.
    Their product fits it best in ratio, where that of its marginals may be far off."""
    dim, rng = len(function.axes), np.random.default_rng(0)
    others = (rng.permuted(np.tile(np.arange(_SAMPLES), (dim, 1)), axis=1).T + 0.5) / _SAMPLES
    marginals, total = {}, 0.0
    for k, (axis, part) in enumerate(zip(function.axes, function.partitions, strict=True)):
        cells = zip(pairwise(part.breaks), part.degrees, strict=True)
        steps = Partition.at(x for ends, p in cells for x in np.linspace(*ends, min(p, 11) + 2))
        points = np.tile(others, (steps.size, 1, 1))
        points[:, :, k] = steps.rule[0][:, None]
        values = function(torch.from_numpy(points).flatten(0, 1)).abs().view(steps.size, -1)
        logs = (values + 1e-15 * values.max()).log().mean(1)
        core = logs.exp() * torch.from_numpy(steps.widths).sqrt()
        marginals[axis] = Separated((axis,), (steps,), Train.of([core[None, :, None]]))
        total += steps.widths @ logs.numpy() / dim
    return marginals, math.exp(total)


def split(
    form: WeakForm, geometric: bool = False, point: np.ndarray | None = None
) -> list[AxisForm]:
    """``Σ_i L_i ⊗ Π_(j≠i) W_j``, with every term moved to axis zero.

    It is the form itself where that is separable. Otherwise coefficients are averaged over the
    other axes and mixed derivatives dropped. The weights make it exact for a diffusion that is
    a product, such as that of a layered medium. A preconditioner takes ``geometric`` means of it.
    With a ``point``, the values on the lines through it take the place of the averages.
    """
    space, axes = form.box.space, [AxisForm() for _ in range(form.box.dim)]
    marginals = {
        id(c): dict(zip(c.axes, c.marginals(point), strict=True)) for c in form.coefficients
    }
    means = {id(c): c.at(point) for c in form.coefficients}
    fitted: dict[int, object] = {}
    for term in form.terms if geometric else ():
        c, diffusive = term.coefficient, [factor[1:3] for factor in term.factors] == [(1, 1)]
        if diffusive and c is not None and len(c.axes) > 1 and id(c) not in fitted and c.mean() > 0:
            marginals[id(c)], means[id(c)] = fitted[id(c)] = _geometric_means(c)
    users: dict[int, list[int]] = {}  # the axes along which each coefficient is the diffusion

    def note(axis: int, weight: float, function: Separated | None, factor: Factor) -> None:
        scale, unit = (1.0, None) if function is None else normalised_coefficient(function)
        axes[axis].terms.append(WeakTerm(weight * scale, unit, (factor,)).moved(0))

    for term in form.terms:
        weight, coefficient, (factor, *mixed) = term
        if mixed:
            continue
        if len(term.axes) == 1:
            note(factor.axis, weight, coefficient, factor)
        elif factor == Factor(factor.axis):
            assert coefficient is not None
            for part in additive_part(coefficient, point):
                note(part.axes[0], weight, part, factor)
        else:
            marginal = marginals[id(coefficient)].get(factor.axis)
            note(
                factor.axis, weight * (1 if marginal else means[id(coefficient)]), marginal, factor
            )
            if factor.trial and factor.test and means[id(coefficient)] > 0:
                users.setdefault(id(coefficient), []).append(factor.axis)

    for axis, own_form in enumerate(axes):
        others = max(1, len(space) - (axis in space))
        shares = {key: sum(a != axis for a in used) / others for key, used in users.items()}
        shares = {key: share for key, share in shares.items() if share and axis in marginals[key]}
        if shares:
            parts = [
                marginals[key][axis].scaled(share / means[key]) for key, share in shares.items()
            ]
            rest = Separated.constant(max(0.0, 1 - sum(shares.values())))
            scale, unit = normalised_coefficient(add([*parts, replace(rest, axes=(axis,))]))
            if unit is not None:
                own_form.weight = WeakTerm(scale, unit, (Factor(axis),)).moved(0)

    twins: dict[Hashable, AxisForm] = {}
    return [
        twins.setdefault(
            (
                *map(_key, [axis_form.weight, *axis_form.terms]),
                form.boundary.constraints([k]) if k in space else k,
            ),
            axis_form,
        )
        for k, axis_form in enumerate(axes)
    ]


def undershoot(form: WeakForm, axes: Sequence[AxisForm]) -> float:
    """About how far the sum of the axes' reactions falls below the least of the whole one. That of
    a positive peak is negative in the corners."""
    box, rng = form.box, np.random.default_rng(0)
    points = torch.from_numpy(quantiles(box.laws, scatter(rng, 400, box.dim).clip(1e-6, 1 - 1e-6)))
    reaction = points.new_zeros(len(points))
    for weight, c, (factor, *mixed) in form.terms:
        if not mixed and factor == Factor(factor.axis):
            reaction += weight * (1.0 if c is None else c(points[:, list(c.axes)]))
    return float(reaction.min()) - sum(axis.extremes(0, 0)[0] for axis in axes)


def _key(term: WeakTerm | None) -> Hashable:
    """Equal for terms that agree to rounding error."""
    if term is None or term.coefficient is None:
        return term and (f"{term.weight:.14e}", term.factors)
    values = term.coefficient.train.cores[0].numpy().ravel() * term.weight
    size = abs(values).max()
    digits = tuple(np.round(values / size, 13).tolist())
    return f"{size:.12e}", digits, term.coefficient.partitions, term.factors
