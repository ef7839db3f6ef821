"""The sum of one-axis operators that is nearest to a weak form."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from tnpde.core.functions.separated import Separated, add
from tnpde.solver.problems.weak_form import (
    Factor,
    WeakForm,
    WeakTerm,
    additive_part,
    normalised_coefficient,
)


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

    def extremes(self, trial: int, test: int) -> tuple[float, float]:
        """About the least and the greatest coefficient of the terms with these derivatives."""
        terms = [term for term in self.terms if term.factors[0][1:] == (trial, test, None)]
        if all(term.coefficient is None for term in terms):
            return (total := sum(term.weight for term in terms)), total
        nodes = (c.partitions[0].rule[0] for _, c, _ in terms if c is not None)
        points = torch.from_numpy(np.concatenate([np.linspace(0, 1, 33), *nodes])[:, None])
        values = np.zeros(len(points))
        for weight, coefficient, _ in terms:
            values += weight * (1.0 if coefficient is None else coefficient(points).numpy())
        return float(values.min()), float(values.max())


def split(form: WeakForm) -> list[AxisForm]:
    """``Σ_i L_i ⊗ Π_(j≠i) W_j``, with every term moved to axis zero.

    It is the form itself where that is separable. Otherwise coefficients are averaged over the
    other axes and mixed derivatives dropped. The weights make it exact for a diffusion that is
    a product, such as that of a layered medium.
    """
    space, axes = form.box.space, [AxisForm() for _ in range(form.box.dim)]
    marginals = {id(c): dict(zip(c.axes, c.marginals(), strict=True)) for c in form.coefficients}
    means = {id(c): c.mean() for c in form.coefficients}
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
            for part in additive_part(coefficient):
                note(part.axes[0], weight, part, factor)
        else:
            own = marginals[id(coefficient)].get(factor.axis)
            note(factor.axis, weight * (1 if own else means[id(coefficient)]), own, factor)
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
                *map(_key, [own.weight, *own.terms]),
                form.boundary.constraints([k]) if k in space else k,
            ),
            own,
        )
        for k, own in enumerate(axes)
    ]


def _key(term: WeakTerm | None) -> Hashable:
    """Equal for terms that agree to rounding error."""
    if term is None or term.coefficient is None:
        return term and (f"{term.weight:.14e}", term.factors)
    values = term.coefficient.train.cores[0].numpy().ravel() * term.weight
    size = abs(values).max()
    digits = tuple(np.round(values / size, 13).tolist())
    return f"{size:.12e}", digits, term.coefficient.partitions, term.factors
