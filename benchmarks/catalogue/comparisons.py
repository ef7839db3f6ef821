"""Problems without a closed form, with meshes on which scikit-fem is accurate enough."""

from typing import NamedTuple

import sympy as sp

import tnpde as tn
from benchmarks.catalogue.solvers import collocation, distance, finite_elements, graded
from benchmarks.catalogue.stationary import coupled_operator, cube


class Comparison(NamedTuple):
    box: tn.Box
    source: object
    operator: dict
    nodes: list
    tol: float


def against_finite_elements(u, comparison):
    box, source, operator, nodes, _ = comparison
    return distance(u, *finite_elements(box, nodes, source, **operator))


square, (x, y) = cube(2)
solid, (_, _, z) = cube(3)
inside = (abs(x - 0.5) < 0.2) & (abs(y - 0.5) < 0.2)

COMPARISONS = {
    "2D, a matrix diffusion and three kinds of condition": Comparison(
        square,
        sp.exp(x * y),
        {
            "diffusion": [[1 + x, y / 3], [y / 3, 2 - x * y]],
            "advection": [3 * y, -2],
            "reaction": x,
            "bc": [(tn.Dirichlet(y**2), tn.Robin(1 + y, 2)), (tn.Neumann(x), tn.Neumann(-1))],
        },
        [graded([0, 1], 8, 16)] * 2,
        1e-5,
    ),
    "2D, an inclusion of contrast 100": Comparison(
        square,
        1,
        {"diffusion": sp.Piecewise((100, inside), (1, True))},
        [graded([0, 0.3, 0.7, 1], 8, 4)] * 2,
        1e-4,
    ),
    "3D, coupled coefficients and g = 1": Comparison(
        solid, 1, coupled_operator(solid.x), [graded([0, 1], 2, 6)] * 3, 1e-4
    ),
    "3D, Robin and Neumann faces": Comparison(
        solid,
        sp.cos(x * z + y),
        {
            "diffusion": 1 + x * y * z,
            "bc": [
                (tn.Robin(2, y), tn.Robin(1)),
                (tn.Neumann(z), tn.Neumann(0)),
                (tn.Neumann(0), tn.Robin(3, x)),
            ],
        },
        [graded([0, 1], 1, 4)] * 3,
        1e-4,
    ),
}


def reaction_diffusion(kind):
    """A problem at d = 4 whose source is not separable, and its dense reference."""
    box, s = cube(4)
    source = sp.log(2 + sum(s)) if kind == "log" else sp.sqrt(1 + sum(own**2 for own in s))
    operator = {
        "diffusion": 1 + s[0] * s[2] / 2 + s[1] / 3,
        "reaction": 1 + sum(own**2 for own in s),
    }
    return tn.PDE(box, **operator), source, collocation(box, 20, source, **operator)
