import numpy as np
import pytest
import scipy.special as special
import scipy.stats as stats
import torch

import tnpde as tn
from tnpde.core.spaces import legendre
from tnpde.core.spaces.partition import Partition
from tnpde.core.spaces.polynomials import polynomials

CLASSICAL = [
    (stats.norm(3, 2), lambda n, y: special.eval_hermitenorm(n, (y - 3) / 2)),
    (stats.gamma(2.5, scale=3), lambda n, y: special.eval_genlaguerre(n, 1.5, y / 3)),
    (stats.gamma(0.5), lambda n, y: special.eval_genlaguerre(n, -0.5, y)),
    (stats.beta(2, 5, 1, 2), lambda n, y: special.eval_jacobi(n, 4, 1, y - 2)),
    (stats.beta(0.5, 0.5), lambda n, y: special.eval_jacobi(n, -0.5, -0.5, 2 * y - 1)),
    (stats.uniform(-1, 2), special.eval_legendre),
]


@pytest.mark.parametrize(("law", "classical"), CLASSICAL)
def test_the_polynomials_are_the_classical_ones(law, classical):
    parameters = tn.Parameters([law])
    y = parameters.sample(50)
    values = polynomials(parameters.laws[0], 6)(parameters.to_unit(y, y)[:, 0]).numpy()
    for degree, own in enumerate(values):
        exact = classical(degree, y[:, 0].numpy())
        assert own == pytest.approx(exact * (own @ exact) / (exact @ exact), abs=1e-8)


@pytest.mark.parametrize(
    "law",
    [stats.norm(), stats.triang(0.3), stats.laplace(), stats.lognorm(0.5), stats.beta(0.7, 3)],
)
def test_pieces_are_orthonormal_and_integrate_the_moments(law):
    parameters = tn.Parameters([law])
    (own,) = parameters.laws
    part = Partition.at(own.quantile(np.array([0.2, 0.7])), 5, law=own)
    nodes, weights = part.with_degrees(lambda degree: 9).rule
    values = legendre.evaluate(part, torch.from_numpy(nodes)).numpy()
    assert values.T @ (weights[:, None] * values) == pytest.approx(np.eye(18), abs=1e-9)
    y = parameters.from_unit(nodes[:, None], [0])[:, 0]
    assert [weights @ y**k for k in range(4)] == pytest.approx(
        [law.moment(k) for k in range(4)], abs=1e-10
    )


def test_draws_follow_the_square_of_a_polynomial():
    parameters = tn.Parameters([stats.norm()])
    coefficients = torch.tensor([[0.0], [1.0], [0.0]]).double().expand(-1, 20_000)
    unit = polynomials(parameters.laws[0], 3).draw(coefficients, np.random.default_rng(0))
    y = parameters.from_unit(unit[:, None].numpy(), [0])[:, 0]
    assert stats.kstest(abs(y), stats.maxwell.cdf).pvalue > 0.01


@pytest.mark.parametrize(
    ("laws", "error", "message"),
    [
        ([], ValueError, "none"),
        (stats.norm(), TypeError, "list"),
        ([stats.norm], TypeError, "frozen"),
        ([stats.poisson(3)], TypeError, "discrete poisson"),
        ([stats.norm(0, -1)], ValueError, "not one valid law"),
        ([stats.norm([0, 1])], ValueError, "not one valid law"),
        ([stats.norm(), stats.cauchy()], ValueError, "Parameter 1.*too heavy"),
    ],
)
def test_a_wrong_law_is_named(laws, error, message):
    with pytest.raises(error, match=message):
        tn.Parameters(laws)
