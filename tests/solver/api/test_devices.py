"""The verbs leave global state alone, and keep each tensor on its device."""

import numpy as np
import pytest
import sympy as sp
import tensorly
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tnpde as tn
from tests.support.catalogue import cube

BOX, (x, y) = cube(2)
POINTS = [[0.3, 0.6], [0.8, 0.1]]


def everything(device=None):
    """Values from each route through the library."""
    plain, options = tn.PDE(BOX), {"tol": 1e-3, "device": device}
    coupled = tn.PDE(BOX, 1 + x * y, [30, 0], bc=[tn.Dirichlet(y), tn.Robin(1, x)])
    u, v = tn.solve(plain, 1, **options), tn.solve(coupled, sp.log(1 + x + y), **options)
    G = tn.learn(plain, [x * y, sp.sqrt(1 + x + y)], **options)
    values = [u(POINTS), (u * v + u).grad(POINTS)[:, 0], v.integral()[None], G(x * y)(POINTS)]
    values.append(tn.green(plain, **options).kernel(POINTS, POINTS[::-1]))
    for optimizer in (tn.GaussNewton(), torch.optim.SGD):
        model = tn.DecGreenNetTT(BOX, hidden=[3])
        tn.train(
            model,
            coupled,
            [sp.log(1 + x + y)],
            method=tn.Training(optimizer, steps=1),
            device=device,
        )
        values.append(model(POINTS, x).detach())
    return torch.cat(values)


class OneDevice(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        devices = {t.device for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)}
        assert len(devices) <= 1, f"{function} mixes {devices}"
        return function(*args, **(kwargs or {}))


def test_no_global_state_changes_and_results_repeat():
    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        return (
            generators,
            torch.get_default_dtype(),
            torch.get_default_device(),
            tensorly.get_backend(),
        )

    before, first = state(), everything()
    assert state() == before
    assert first.dtype == torch.float64
    with torch.no_grad():
        assert torch.allclose(everything(), first, rtol=1e-6)


def test_no_tensor_is_made_on_the_default_device():
    with torch.device("meta"), OneDevice():
        assert everything("cpu").isfinite().all()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_agrees_with_the_cpu():
    values = everything("cuda")
    assert values.is_cuda
    assert torch.allclose(values.cpu(), everything(), rtol=1e-2, atol=1e-5)
