import pytest
import torch

from tnpde.core.tensors.rounding import svd

CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_an_ill_conditioned_matrix(device, fails, monkeypatch):
    def failing(*args, **options):
        raise torch.linalg.LinAlgError

    if fails:
        monkeypatch.setattr(torch.linalg, "svd", failing)
    steps = torch.arange(60, dtype=torch.float64, device=device)
    hilbert = 1 / (1 + steps[:, None] + steps[:40])
    left, values, right = svd(hilbert)
    assert (left * values @ right - hilbert).norm() < 1e-14
    assert (left.T @ left - torch.eye(40, device=device)).norm() < 1e-13
    assert svd(hilbert, full_matrices=True)[0].shape == (60, 60)
