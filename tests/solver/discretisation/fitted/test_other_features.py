import pytest

import tnpde as tn
from benchmarks.catalogue.features import Chebyshev
from benchmarks.catalogue.references import true_error
from benchmarks.catalogue.stationary import CATALOGUE, cube, thin_layers
from tnpde.core.spaces.networks import Perceptron

NAMES = [
    "sum of sines, d=5",
    "Helmholtz, d=3",
    "boundary layer, d=2",
    "pure Neumann, d=1",
    "periodic channel, d=2",
]


@pytest.mark.parametrize("name", [*NAMES, "coupled coefficients, d=10"])
@pytest.mark.parametrize("features, kind", [(tn.Neural(), Perceptron), (Chebyshev, Chebyshev)])
def test_any_features_keep_the_contract(name, features, kind):
    problem = CATALOGUE[name][0]()
    u = tn.solve(problem.pde, problem.source, method=tn.Galerkin(features))
    assert all(isinstance(own.inner, kind) for own in u.features)
    assert true_error(u, problem.exact) <= 1.5 * u.error_estimate
    assert u.error_estimate <= 1e-6


def test_at_equal_width_a_trained_layer_is_ten_times_better_than_a_frozen_one():
    problem, errors = thin_layers(1e-4), []
    for trained in (False, True):
        with pytest.raises(tn.AccuracyError, match="features do not reach") as caught:
            tn.solve(problem.pde, 1, 1e-9, method=tn.Galerkin(tn.Neural(12, trained)))
        assert caught.value.best.features[0].size <= 13
        errors.append(true_error(caught.value.best, problem.exact))
    assert errors[1] < errors[0] / 10


def test_groups_that_cannot_meet_the_boundary_are_refused():
    pde = tn.PDE(cube(4)[0], bc=tn.Dirichlet(1))
    with pytest.raises(ValueError, match="group of its own"):
        tn.solve(pde, 1, method=tn.Galerkin(tn.Neural(), groups=[[0, 1], [2, 3]]))
    with pytest.raises(ValueError, match="at most 3 axes"):
        tn.solve(pde, 1, method=tn.Galerkin(tn.Neural(), groups=[range(4)]))


@pytest.mark.slow
def test_a_frozen_layer_may_have_more_units_than_the_test_space_has_nodes():
    problem, method = thin_layers(), tn.Galerkin(tn.Neural(trained=False))
    assert true_error(tn.solve(problem.pde, problem.source, method=method), problem.exact) < 1e-6
