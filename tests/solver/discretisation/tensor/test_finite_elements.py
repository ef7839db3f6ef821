"""scikit-fem agrees on problems that have no closed form."""

import pytest

import tnpde as tn
from benchmarks.catalogue.comparisons import COMPARISONS, against_finite_elements


@pytest.mark.parametrize("name", COMPARISONS)
def test_agreement(name):
    comparison = COMPARISONS[name]
    u = tn.solve(tn.PDE(comparison.box, **comparison.operator), comparison.source, comparison.tol)
    assert against_finite_elements(u, comparison) < comparison.tol
