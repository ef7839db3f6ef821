import numpy as np
import pytest
import scipy.stats as stats

import tnpde as tn

LINE = tn.Box([(0, 1)])


class Ramp(stats.rv_continuous):
    """Its cdf is SciPy's quadrature."""

    def _pdf(self, x):
        return 2 * x


class Inconsistent(Ramp):
    def _pdf(self, x):
        return 2.00001 * x

    def _cdf(self, x):
        return x**2


def moments(law):
    parameters = tn.Parameters([law])
    u = tn.solve(tn.PDE(LINE, parameters=parameters), 8 * parameters.x[0], 1e-8)
    return u.mean()([[0.5]]).item(), u.variance()([[0.5]]).item()


POLES = [
    stats.beta(0.2, 0.2),
    stats.beta(3, 0.1, 0.1, 0.7),
    stats.arcsine(),
    stats.rdist(0.3),
    stats.weibull_max(0.5),
    stats.genpareto(-3),
    stats.johnsonsb(0, 0.1),
    stats.pearson3(-4),  # SciPy does not report the end of its support
    stats.dgamma(0.3),
]
POOR_QUANTILES = [
    stats.invgauss(0.15),
    stats.invgauss(0.05, loc=-1, scale=3),
    stats.exponnorm(1.5),
    stats.rice(1),
    stats.tukeylambda(-0.05),
    stats.vonmises(4),
]


@pytest.mark.parametrize("law", POLES + POOR_QUANTILES, ids=lambda law: law.dist.name)
def test_the_mean_and_the_variance_are_the_law_s(law):
    assert moments(law) == pytest.approx((law.mean(), law.var()), rel=1e-8, abs=1e-9)


def test_a_law_with_only_a_density():
    assert moments(Ramp(a=0, b=1)()) == pytest.approx((2 / 3, 1 / 18), rel=1e-10)


def test_a_histogram_with_many_bins():
    counts, edges = np.histogram(np.random.default_rng(0).normal(size=5000), 700)
    centres, shares = (edges[1:] + edges[:-1]) / 2, counts / counts.sum()
    mean = shares @ centres
    variance = shares @ (centres - mean) ** 2 + (edges[1] - edges[0]) ** 2 / 12
    law = stats.rv_histogram((counts, edges), density=False)
    assert moments(law) == pytest.approx((mean, variance), abs=1e-11)


@pytest.mark.parametrize("law", [stats.alpha(3.5), stats.rel_breitwigner(36.5)])
def test_a_heavy_tail_is_seen_past_the_digits_of_the_cdf(law):
    with pytest.raises(ValueError, match="too heavy"):
        tn.Parameters([law])


def test_a_density_and_a_cdf_that_disagree():
    with pytest.raises(ValueError, match="disagree"):
        moments(Inconsistent(a=0, b=1)())
