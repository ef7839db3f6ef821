"""A space for all the axes of a box, in which a random PDE is solved to a tolerance."""

import math
from collections.abc import Iterator
from operator import methodcaller

import numpy as np

from tnpde.core.adapt import Attempt, adapt
from tnpde.core.context import Context
from tnpde.core.estimate import SAFETY, Estimate
from tnpde.core.fields.field import Field
from tnpde.core.limits import AccuracyError
from tnpde.core.spaces.hp import FourierSpace, HpSpace
from tnpde.core.spaces.partition import Partition, union
from tnpde.solver.discretisation.fem.discrete import Discrete
from tnpde.solver.discretisation.fem.elements import ProductSpace
from tnpde.solver.discretisation.fem.factors import Factoriser
from tnpde.solver.discretisation.fem.uniqueness import check_range
from tnpde.solver.discretisation.tensor.tensor_product import TensorProduct
from tnpde.solver.problems.equation import Equation

MAX_SIZE = 8000  # functions; with high degrees, their matrices are nearly dense
_SHARE = 0.2  # of the tolerance, for the space
_DRAWS = 8  # of the parameters, for each estimate


def _attempts(
    equation: Equation, source: Field, tol: float, context: Context
) -> Iterator[Attempt[tuple[Discrete, float]]]:
    box, partitions = equation.box, [Partition()] * len(equation.box.space)
    rng, factoriser = np.random.default_rng(context.seed), Factoriser(1, tol, context)
    on_host = Context(deadline=context.deadline)
    for aim in tol * np.geomspace(1, 1e-2, 5):
        point = box.draw(1, rng)[0].tolist()
        held = methodcaller("held", {axis: point[axis] for axis in box.random})
        solver = TensorProduct(equation.mapped(held), aim, on_host)
        solver.solve(held(source), aim, on_host)
        for axis, space in zip(box.space, solver.spaces, strict=False):
            assert isinstance(space, HpSpace | FourierSpace)
            needed = (
                Partition(degrees=(4 * space.count,))
                if isinstance(space, FourierSpace)
                else space.partition
            )
            partitions[axis] = union(partitions[axis], needed)
        richer = [HpSpace(partition).enriched().partition for partition in partitions]
        coarse, fine = (
            ProductSpace(box, p, equation.boundary.periodic) for p in (partitions, richer)
        )
        if fine.size > MAX_SIZE:
            raise AccuracyError(
                f"Space needs {fine.size:,} functions, more than {MAX_SIZE:,}. Use Galerkin()."
            )
        poorer, discrete = (Discrete(equation, source, s, factoriser) for s in (coarse, fine))
        check_range(discrete, rng)
        y, inside = discrete.draw(_DRAWS, rng), fine.region()
        exact = discrete.solve(y)
        difference = coarse.embedded(fine, poorer.solve(y)) - exact
        gap = math.sqrt(inside.squares(difference) / (inside.squares(exact) or 1.0))
        estimate = Estimate(SAFETY * gap, rounding=discrete.rounding)
        yield Attempt((discrete, estimate.total), estimate)


def resolved_on_box(
    equation: Equation, source: Field, tol: float, context: Context
) -> tuple[Discrete, float]:
    """The problem in a product space, and that space's error in the mean over the parameters.
    The adaptive solver chooses the elements, at one value of the parameters after another."""
    try:
        return adapt(_attempts(equation, source, _SHARE * tol, context), _SHARE * tol, context)
    except AccuracyError as error:
        raise error.missed(math.inf, tol, error.cause) from None  # a space is no result
