import numpy as np
import pytest
import scipy.stats as stats
import sympy as sp
import torch
from hypothesis import given
from hypothesis import strategies as st

import tnpde as tn
from tnpde import natural
from tnpde.core.tensors.trees import Tree

LAWS = tn.Parameters(
    [stats.norm(), stats.uniform(), stats.beta(2, 3), stats.gamma(2), stats.uniform()]
)
LAYOUTS = ["train", "tree", [[0, 3], [[1, 4], 2]]]


def random_network(layout, outputs=1, seed=0):
    model, rng = natural.TensorNetwork(LAWS, layout, rank=3, degree=3), np.random.default_rng(seed)
    shapes = [core.shape for core in model.tree.cores]
    shapes[-1] = (*shapes[-1][:-1], outputs)
    cores = tuple(torch.from_numpy(rng.standard_normal(shape)) for shape in shapes)
    return model.with_tree(Tree(model.tree.shape, cores).orthogonal())


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_optimal_draws_make_the_empirical_gramian_the_identity(layout, outputs):
    tangent = random_network(layout, outputs).tangent()
    sample = natural.optimal(tangent, 30_000, np.random.default_rng(0))
    assert sample.rip < 3 * (tangent.dimension / 30_000) ** 0.5


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_christoffel_function_is_that_of_the_span_of_the_derivatives(layout):
    """Against the projector on the columns of autograd's Jacobian, on an exact quadrature."""
    model = random_network(layout)
    rules = [axis.partition.rule for axis in model.axes]
    nodes, weights = (
        np.stack(np.meshgrid(*own), -1).reshape(-1, 5) for own in zip(*rules, strict=True)
    )
    unit, weights = torch.from_numpy(nodes), torch.from_numpy(weights.prod(1))

    features = model.features(unit)

    def values(*cores):
        return Tree(model.tree.shape, cores).bases(features)[-1][0] * weights.sqrt()

    blocks = torch.func.jacfwd(values, tuple(range(9)))(*model.tree.cores)
    vectors, sizes, _ = torch.linalg.svd(torch.cat([own.flatten(1) for own in blocks], 1), False)
    span, tangent = vectors[:, sizes > 1e-10 * sizes[0]], model.tangent()
    assert span.shape[1] == tangent.dimension
    assert torch.allclose(
        tangent.design(unit).christoffel() * weights, span.square().sum(1), atol=1e-9
    )


@given(st.sampled_from(LAYOUTS), st.integers(1, 3), st.integers(0, 99))
def test_the_retraction_follows_the_tangent_and_the_adjoint_is_one(layout, outputs, seed):
    model, rng = random_network(layout, outputs, seed), np.random.default_rng(seed)
    tangent, unit = model.tangent(), model.draw(20, rng)
    design = tangent.design(unit)
    direction = torch.from_numpy(rng.standard_normal(design.size))
    change = (tangent.moved(1e-7 * direction).values(unit) - model.values(unit)) / 1e-7
    assert (change - design(direction)).norm() < 1e-3 * change.norm()
    assert float(design.adjoint(change) @ direction) == pytest.approx(
        float((change * design(direction)).sum())
    )


@given(st.sampled_from(LAYOUTS), st.integers(0, 99))
def test_padding_and_conversion_keep_the_function(layout, seed):
    model, rng = random_network(layout, seed=seed), np.random.default_rng(seed)
    unit = model.draw(20, rng)
    padded = model.padded(rng.integers(3, 7, 9).tolist(), [6] * 5, rng)
    assert torch.allclose(padded.separated(1e-13).integrated([0])(unit), model.values(unit)[:, 0])


def test_rounding_as_the_retraction_finds_the_rank():
    box = tn.Box([(0, 1)] * 4)
    loss = natural.Distance(sp.Add(*box.x) ** 2, box)
    descent = natural.Descent(
        natural.TensorNetwork(box), loss, natural.Scheme(retraction=natural.Rounding(1e-8))
    )
    descent.run(20)
    assert descent.validate() < 1e-14
