import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tnpde.core.spaces import legendre
from tnpde.core.spaces.resolve import probes_around, resolve

POINTS = np.random.default_rng(0).random(500)


def misfit(function, **options):
    result = resolve(lambda t: function(t)[:, None], **options)
    values = legendre.evaluate(result.partition, torch.from_numpy(POINTS)) @ result.coefficients
    return abs(values[:, 0].numpy() * np.exp(result.log_scale) / function(POINTS) - 1).max(), result


@pytest.mark.parametrize("scale", [1e-250, 1, 1e250])
@pytest.mark.parametrize("function", [np.exp, np.sqrt, lambda t: 2 + np.sin(500 * t)])
def test_functions_are_resolved_at_any_scale(function, scale):
    assert misfit(lambda t: scale * function(t))[0] < 1e-11


@given(st.floats(0.001, 0.999))
def test_a_jump_becomes_a_corner(place):
    error, result = misfit(lambda t: np.exp(t) + (t > place))
    assert error < 1e-12
    assert result.partition.corners == pytest.approx((place,), abs=1e-14)


def test_probes_find_a_spike_between_the_nodes():
    _, result = misfit(
        lambda t: 1 + 1e6 * np.exp(-1e12 * (t - 0.3) ** 2), probes=probes_around(np.array([0.3]))
    )
    mean = float(legendre.mean(result.partition) @ result.coefficients) * np.exp(result.log_scale)
    assert mean == pytest.approx(1 + np.sqrt(np.pi), rel=1e-9)


def test_noise_is_reported_and_not_fitted():
    rng = np.random.default_rng(0)
    _, result = misfit(lambda t: 1 + 1e-6 * rng.standard_normal(len(t)))
    assert 3e-7 < result.error < 1e-5
    assert result.partition.size < 10
