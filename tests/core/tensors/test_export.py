import pytest
from hypothesis import given
from numpy.testing import assert_allclose

from tests.support.trains import entries, modes, random_train, seeds
from tnpde.core.tensors import export


@given(modes, seeds)
def test_tensorly_sees_the_same_tensor(modes, seed):
    train, product = random_train(modes, seed), random_train([2, *modes], seed, rank=1)
    tensor = export.to_tt(train)
    tensor.factors = [core.numpy() for core in tensor.factors]
    assert_allclose(tensor.to_tensor(), entries(train), atol=1e-10)
    weights, factors = export.to_cp(product)
    cp = type(export.to_cp(product))((weights.numpy(), [factor.numpy() for factor in factors]))
    assert_allclose(cp.to_tensor(), entries(product), atol=1e-10)


def test_what_cannot_be_exported_is_refused():
    with pytest.raises(ValueError, match="dense bonds of rank 2"):
        export.to_cp(random_train([2, 2], 0, rank=2))
    with pytest.raises(ValueError, match="memory limit"):
        export.check_size([(100, 200, 100)] * 1000, "")
