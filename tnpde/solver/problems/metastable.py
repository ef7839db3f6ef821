"""Two exact rewritings of a stationary equation with a drift, as for a rare transition."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import sympy as sp

from tnpde.core.fields.as_sympy import as_expression
from tnpde.core.fields.field import Expression, Field, Values
from tnpde.core.spaces.box import Box, Face
from tnpde.core.spaces.search import local_maxima
from tnpde.solver.problems.conditions import FaceField
from tnpde.solver.problems.equation import Equation, Problem
from tnpde.solver.problems.residual import Integrand

_FLOOR = 1e-11  # of the weight, past which float64 gains nothing from it


def active_axes(problem: Problem) -> list[int] | None:
    """The axes along which the solution varies, if there are others.

    Let the faces of some axes reflect, and let only the derivatives along them have coefficients
    that depend on them. Then a function of the other axes solves the problem, and by the maximum
    principle nothing else does: those coordinates are a Markov process of their own.
    """
    equation, boundary = problem.equation, problem.equation.boundary
    if equation.mesh or equation.residual or equation.nonlinearity or boundary.transfers:
        return None
    plain = all(type(field) is Expression and not field.lookups for field in problem.fields)
    if not (plain and equation.has_advection and boundary.fixed and equation.oriented):
        return None
    reactions = (
        t.scale * as_expression(t.field, equation.box, "") for t in equation.terms if not t.trial
    )
    if not all(reaction.is_nonnegative for reaction in reactions):
        return None
    faces = [*boundary.fixed, *(face for given in boundary.fluxes for face in given.faces)]
    active = {face.axis for face in faces}.union(equation.box.random, problem.source.axes)
    active.update(axis for field in boundary.fields for axis in field.axes)
    while True:
        felt = (t for t in equation.terms if active.issuperset(t.trial))
        if (wider := active.union(*((*t.field.axes, *t.test) for t in felt))) == active:
            return sorted(active) if len(active) < equation.box.dim else None
        active = wider


def on_axes(problem: Problem, axes: Sequence[int]) -> Problem:
    """The problem on its active axes alone."""
    equation, new = problem.equation, {axis: k for k, axis in enumerate(axes)}
    box = Box.of([equation.box.axes[axis] for axis in axes])

    def moved(field: Field) -> Field:
        return field.bound(box, {})

    def renumbered(faces: Sequence[Face] | set[Face]) -> list[Face]:
        return [Face(new[axis], side) for axis, side in faces]

    boundary = equation.boundary.mapped(moved)
    boundary.fixed = set(renumbered(boundary.fixed))
    boundary.periodic = {new[axis] for axis in boundary.periodic & new.keys()}
    boundary.values, boundary.fluxes = (
        [FaceField(field, renumbered(faces)) for field, faces in role]
        for role in (boundary.values, boundary.fluxes)
    )
    terms = tuple(
        t._replace(
            field=moved(t.field),
            trial=(*(new[a] for a in t.trial),),
            test=(*(new[a] for a in t.test),),
        )
        for t in equation.terms
        if new.keys() >= set(t.trial)
    )
    domain = Box.of(box.axes[: len(box.space)])
    data = {"forcing": sp.S.Zero, "source_weight": sp.S.One}  # which the source holds by now
    reduced = replace(equation, domain=domain, box=box, terms=terms, boundary=boundary, **data)
    return Problem.stationary(reduced, moved(problem.source))


def path_integral(slopes: Sequence[sp.Expr], box: Box) -> sp.Expr | None:
    """That of a vector field from the centre, along one axis after another, if SymPy finds it."""
    middles, parts = {box.x[k]: sum(box.intervals[k]) / 2 for k in box.space}, []
    for x, slope in zip(box.x, slopes, strict=False):
        middle = middles.pop(x)
        if (slope := slope.xreplace(middles)).count_ops() > 200:
            return None
        primitive = sp.integrate(slope, x, meijerg=False, risch=False, heurisch=False)
        if primitive.has(sp.Integral):
            return None
        parts.append(primitive - primitive.xreplace({x: middle}))
    total = sp.Add(*parts)
    return None if total.has(sp.I, sp.nan, sp.zoo) else total


def _potential(equation: Equation) -> sp.Expr | None:
    """Φ with ``A grad Φ = b``, if there is one."""

    def coefficient(*key: tuple[int, ...]) -> sp.Expr:
        terms = (t for t in equation.terms if t[2:] == key)
        return sp.Add(*(t.scale * as_expression(t.field, equation.box, "") for t in terms))

    slopes = [coefficient((k,), ()) / coefficient((k,), (k,)) for k in equation.box.space]
    return path_integral(slopes, equation.box)


def boltzmann_weighted(problem: Problem, scalar: Equation, values: Values) -> Problem:
    """A problem with a residual, with ``exp(-Φ)`` in every test function. Any weight leaves the
    solution as it is.

    With a gradient drift this one makes the form symmetric, so that a barrier is a poor
    conductor and no longer a near singularity."""
    box, residual = scalar.box, problem.equation.residual
    assert residual is not None
    if (potential := _potential(scalar.substituted(values))) is None:
        return problem
    depth = Expression(-potential, box, "The potential")

    def depths(unit: np.ndarray) -> np.ndarray:
        return depth.sample(unit[:, list(depth.axes)], check=False)

    bottoms = local_maxima(depths, box.draw(2000, np.random.default_rng(0)), 8)
    if not np.isfinite(deepest := depths(bottoms).max()):
        return problem
    weight = sp.exp(sp.Add(-potential, -deepest), evaluate=False) + _FLOOR

    def integrands() -> Iterator[Integrand]:
        for part in residual.integrands:
            expr, name = as_expression(part.field, box, ""), part.field.name
            if residual.is_essential(part):
                yield part
                continue
            yield part._replace(field=Expression(expr * weight, box, name))
            for axis in part.test:
                slope = -potential.diff(box.x[axis]) * (weight - _FLOOR)
                yield part._replace(field=Expression(expr * slope, box, name), test=())

    weighted = replace(residual, integrands=tuple(p for p in integrands() if not p.field.is_zero))
    return replace(problem, equation=replace(problem.equation, residual=weighted))
