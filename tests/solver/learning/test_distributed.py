"""Two processes under torchrun train to what one does."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tnpde as tn
from tests.support import saved

RUNS = [
    ("adam", tn.Residual(points=32), 3),
    ("adam", tn.Residual(), 3),
    ("adam", tn.Energy(), 1),
    ("adam", tn.Energy(points=33), 3),
    ("gauss-newton", None, 1),
    ("natural", None, 3),
    ("natural", tn.Energy(points=32), 2),
]


def results():
    runs = (
        saved.trained(name, sources=[1, saved.x, saved.y][:count], loss=loss, steps=3)
        for name, loss, count in RUNS
    )
    return [(parameters, history.loss) for parameters, history in runs]


def test_two_processes_match_one(tmp_path):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    module = ["-m", "tests.solver.learning.test_distributed", tmp_path]
    subprocess.run([*launch, *module], cwd=Path(__file__).parents[3], check=True, timeout=200)
    for (alone, losses), *shared in zip(
        results(), *(tn.load(tmp_path / own) for own in "01"), strict=True
    ):
        assert torch.equal(shared[0][0], shared[1][0])
        assert torch.allclose(shared[0][0], alone, atol=1e-7) and shared[0][1] == pytest.approx(
            losses
        )


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    tn.save(results(), Path(sys.argv[1]) / str(torch.distributed.get_rank()))
    torch.distributed.destroy_process_group()
