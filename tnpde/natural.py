"""The parts of natural gradient descent, to combine by hand or to replace."""

from tnpde.solver.learning.natural.descent import Descent, Scheme
from tnpde.solver.learning.natural.explicit import Linear, Network, Span
from tnpde.solver.learning.natural.framework import Design, Loss, Model, Quadratic, Tangent
from tnpde.solver.learning.natural.objectives import DirichletEnergy, Distance
from tnpde.solver.learning.natural.parts import (
    Adaptive,
    Constant,
    Decreasing,
    Euclidean,
    LeastSquares,
    Line,
    Mixed,
    Projection,
)
from tnpde.solver.learning.natural.samples import Sample, optimal, plain
from tnpde.solver.learning.natural.tensor_networks import Rounding, TensorNetwork

__all__ = [
    "Adaptive",
    "Constant",
    "Decreasing",
    "Descent",
    "Design",
    "DirichletEnergy",
    "Distance",
    "Euclidean",
    "LeastSquares",
    "Line",
    "Linear",
    "Loss",
    "Mixed",
    "Model",
    "Network",
    "Projection",
    "Quadratic",
    "Rounding",
    "Sample",
    "Scheme",
    "Span",
    "Tangent",
    "TensorNetwork",
    "optimal",
    "plain",
]
