import numpy as np
import pytest
import sympy as sp

import tnpde as tn
from tnpde.core.fields.validation import mean_misfit


@pytest.mark.parametrize(("dim", "width"), [(5, 1.5), (20, 1.0), (20, 2.0), (50, 1.0)])
def test_the_mass_of_a_part_that_l2_cannot_see_is_found(dim, width):
    box = tn.Box([(-8, 8)] * dim)
    narrow = tn.fit(sp.Mul(*(sp.exp(-2 * x**2) * (2 / np.pi) ** 0.5 for x in box.x)), box)

    def density(unit, sigma):
        return np.prod(np.exp(-(((16 * unit - 8) / sigma) ** 2) / 2) / sigma / 2.5066282746, 1)

    def mass(function):
        return mean_misfit(function, narrow.separated, box.laws, np.random.default_rng(0)) * 16**dim

    assert 0.3 < mass(lambda x: density(x, 0.5) + density(x, width)) < 4
    assert mass(lambda x: density(x, 0.5)) < 1e-6
