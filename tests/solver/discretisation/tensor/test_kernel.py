import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import kv

import tnpde as tn
from benchmarks.catalogue.references import cube_kernel
from benchmarks.catalogue.stationary import cube


def test_against_the_image_sum():
    x, y = np.random.default_rng(0).random((2, 40, 3))
    x[:4] = [0.4, 0.5, 0.3]
    y[:4] = [[0.6, 0.5, 0.3], [0.4, 0.95, 0.3], [0.4, 0.5, 0.31], [0.40001, 0.5, 0.3]]
    assert_allclose(tn.green(tn.PDE(cube(3)[0])).kernel(x, y), cube_kernel(x, y), rtol=1e-6)


def test_on_another_scale_and_with_the_other_sign():
    box = tn.Box([(5, 15)] * 3)
    G = tn.green(tn.PDE.from_terms(box, [(4, {s: 2}) for s in box.x]), tol=1e-8)
    x, y = np.array([[[0.2, 0.5, 0.7]], [[0.6, 0.5, 0.4]]])
    assert_allclose(G.kernel(5 + 10 * x, 5 + 10 * y), -cube_kernel(x, y) / 40, rtol=1e-8)


@pytest.mark.parametrize("dim", [2, 10])
def test_screened_and_advected_in_a_box_that_is_all_of_space(dim):
    drift = np.linspace(1, -1, dim)
    x, y = np.random.default_rng(1).uniform(-0.3, 0.3, (2, 3, dim))
    G = tn.green(tn.PDE(tn.Box([(-3, 3)] * dim), advection=drift, reaction=25))
    r, k, order = np.linalg.norm(x - y, axis=1), np.sqrt(25 + drift @ drift / 4), dim / 2 - 1
    exact = (
        np.exp((x - y) @ drift / 2) * (k / r) ** order * kv(order, k * r) / (2 * np.pi) ** (dim / 2)
    )
    assert_allclose(G.kernel(x, y), exact, rtol=1e-6)


def test_floating_and_periodic_axes():
    x, y = np.array([[0.1, 0.9, 0.999], [0.7, 0.2, 0.001]])[:, :, None]
    neumann = 1 / 3 - np.maximum(x, y) + (x**2 + y**2) / 2
    assert_allclose(
        tn.green(tn.PDE(cube(1)[0], bc=tn.Neumann())).kernel(x, y), neumann[:, 0], rtol=1e-6
    )
    periodic = np.cosh(abs(x - y) - 0.5) / (2 * np.sinh(0.5))
    assert_allclose(
        tn.green(tn.PDE(cube(1)[0], reaction=1, bc=tn.Periodic())).kernel(x, y),
        periodic[:, 0],
        rtol=1e-6,
    )


def test_it_vanishes_on_a_dirichlet_face():
    assert torch.equal(
        tn.green(tn.PDE(cube(2)[0])).kernel([[0, 0.5]], [[0.5, 0.5]]), torch.zeros(1).double()
    )


def test_what_cannot_be_given_raises():
    box, (x, y) = cube(2)
    with pytest.raises(tn.AccuracyError, match="singular at x = y"):
        tn.green(tn.PDE(box)).kernel([[0.5, 0.5]], [[0.5, 0.5]])
    with pytest.raises(tn.AccuracyError, match="sum of one-axis operators"):
        tn.green(tn.PDE(box, 1 + x * y)).kernel([[0.2, 0.5]], [[0.5, 0.5]])
    with pytest.raises(tn.AccuracyError, match="too small"):
        tn.green(tn.PDE(box, reaction=1e5)).kernel([[0.1, 0.5]], [[0.9, 0.5]])
