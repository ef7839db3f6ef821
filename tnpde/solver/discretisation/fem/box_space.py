"""A space for all the axes of a box, in which a random PDE is solved to a tolerance."""

import math

import numpy as np

from tnpde.core.context import Context, Deadline
from tnpde.core.estimate import SAFETY
from tnpde.core.fields.field import Field
from tnpde.core.limits import AccuracyError
from tnpde.core.spaces.hp import FourierSpace, HpSpace
from tnpde.core.spaces.partition import Partition, union
from tnpde.solver.discretisation.fem.discrete import Discrete
from tnpde.solver.discretisation.fem.elements import ProductSpace
from tnpde.solver.discretisation.fem.expansions import draw
from tnpde.solver.discretisation.tensor.tensor_product import TensorProduct
from tnpde.solver.problems.equation import Equation

MAX_SIZE = 8000  # functions; with high degrees, their matrices are nearly dense


def resolved_on_box(
    equation: Equation, source: Field, tol: float, rng: np.random.Generator, deadline: Deadline
) -> tuple[Discrete, float]:
    """The problem in a product space, and that space's error in the mean over the parameters.
    The adaptive solver chooses the elements, at one value of the parameters after another."""
    box, partitions, error = equation.box, [Partition()] * len(equation.box.space), math.inf
    for aim in tol * np.geomspace(1, 1e-2, 5):
        unit = {
            axis: x for axis, x in enumerate(box.draw(1, rng)[0].tolist()) if axis in box.random
        }
        frozen = equation.mapped(lambda field, unit=unit: field.held(unit))  # type: ignore[misc]
        solver = TensorProduct(frozen, aim, Context(deadline=deadline))
        solver.solve(source.held(unit), aim, Context(deadline=deadline))
        for axis, mesh in zip(box.space, solver.spaces, strict=False):
            assert isinstance(mesh, HpSpace | FourierSpace)
            own = (
                Partition(degrees=(4 * mesh.count,))
                if isinstance(mesh, FourierSpace)
                else mesh.partition
            )
            partitions[axis] = union(partitions[axis], own)
        richer = [HpSpace(own).enriched().partition for own in partitions]
        coarse, fine = (
            ProductSpace(box, own, equation.boundary.periodic) for own in (partitions, richer)
        )
        if fine.size > MAX_SIZE:
            cause = f"space needs {fine.size:,} functions, more than {MAX_SIZE:,}. Use Galerkin()"
            raise AccuracyError.missed(math.inf, tol, cause)
        discrete = Discrete(equation, source, fine)
        y, inside = draw(discrete, 8, rng), fine.region()
        exact = discrete.solve(y)
        rough = coarse.embedded(fine, Discrete(equation, source, coarse).solve(y))
        error = SAFETY * math.sqrt(inside.squares(rough - exact) / (inside.squares(exact) or 1.0))
        if error <= tol:
            break
    return discrete, error
