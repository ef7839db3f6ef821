import pytest
import sympy as sp

import tnpde as tn
from tnpde.solver.problems.metastable import path_integral

BOX = tn.Box([(0, 2), (1, 3)])
x, y = BOX.x


def test_the_path_integral_of_a_gradient_is_its_potential_less_that_of_the_centre():
    potential = x**2 * y + sp.cos(y)
    found = path_integral([potential.diff(s) for s in BOX.x], BOX)
    exact = potential - potential.subs({x: 1, y: 2})
    assert float((found - exact).subs({x: 0.3, y: 2.9})) == pytest.approx(0, abs=1e-12)


def test_a_slope_without_a_primitive_has_no_path_integral():
    assert path_integral([sp.sin(sp.sin(x)), y], BOX) is None
