import json
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import scipy.stats as stats
import skfem
import sympy as sp
import torch
from hypothesis import given
from hypothesis import strategies as st

import tnpde as tn
from benchmarks.catalogue import evolution
from tests.support import saved
from tnpde.io import formulas

SQUARE, LINE, t = tn.Box([(0, 1), (-1, 1)]), tn.Box([(0, 1)]), tn.t
x, y = SQUARE.x
LAWS = tn.Parameters([stats.norm(1, 2), stats.beta(2, 3)])
ELL = tn.Mesh(skfem.MeshTri.init_lshaped().with_boundaries({"left": lambda p: p[0] == -1}))
POINTS = SQUARE.sample(50)


@pytest.fixture
def again(tmp_path):
    def through_a_file(obj):
        tn.save(obj, tmp_path / "own.tnpde")
        return tn.load(tmp_path / "own.tnpde")

    return through_a_file


FUNCTIONS = {
    "sum of products": lambda: tn.solve(tn.PDE(tn.Box([(0, 1)] * 30)), 1),
    "train": lambda: tn.solve(
        tn.PDE(SQUARE, 1 + x * y**2, bc=[tn.Dirichlet(y), tn.Neumann()]), 1, 1e-3
    ),
    "periodic": lambda: tn.solve(
        tn.PDE(SQUARE, bc=[tn.Periodic(), tn.Dirichlet()]), sp.sin(2 * sp.pi * x)
    ),
    "neural": lambda: tn.solve(tn.PDE(SQUARE), x * y, 1e-3, method=tn.Galerkin(tn.Neural())),
    "random": lambda: tn.solve(tn.PDE(LINE, 1 + LAWS.x[1], parameters=LAWS), LAWS.x[0]),
    "variance": lambda: FUNCTIONS["random"]().variance(),
    "fitted": lambda: tn.fit(lambda p: p.sum(1).exp(), SQUARE),
    "float32": lambda: FUNCTIONS["train"]().to(torch.float32),
    "mesh": lambda: tn.solve(tn.PDE(ELL), 1, 1e-2) * tn.solve(tn.PDE(ELL), x, 1e-2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_comes_back_bit_for_bit(name, again):
    u = FUNCTIONS[name]()
    v, points = again(u), (ELL if u.on_mesh else u.box).sample(50)
    assert torch.equal(u(points), v(points)) and torch.equal(u.grad(points), v.grad(points))
    assert (repr(u), u.evaluations, u.axes) == (repr(v), v.evaluations, v.axes)
    assert (u - v).norm() <= 1e-14 * u.norm()


def test_equal_axes_are_stored_once(tmp_path):
    tn.save(tn.solve(tn.PDE(tn.Box([(0, 1)] * 300)), 1), tmp_path / "u")
    assert (tmp_path / "u").stat().st_size < 1e6


@pytest.mark.parametrize(
    "pde",
    [
        tn.PDE(
            SQUARE, bc=[tn.Dirichlet(0.1 * y), tn.Robin(2, sp.Piecewise((1, x < 0.5), (0, True)))]
        ),
        tn.PDE.from_terms(SQUARE, [(1 + x, {x: 2}), (sp.Symbol("k"), {y: 2})]),
        tn.PDE(SQUARE, tn.fit(2 + x * y, SQUARE), nonlinearity=lambda u: u**3),
        tn.PDE(ELL, bc={"left": tn.Dirichlet(y)}),
    ],
)
def test_a_loaded_green_s_function_solves_new_sources_alike(pde, again):
    G = tn.green(pde, 1e-3, values={sp.Symbol("k"): 2})
    G(1)
    H, points = again(G), pde.domain.sample(20)
    assert torch.equal(G(sp.sin(9 * x))(points), H(sp.sin(9 * x))(points))


def test_a_learned_one_keeps_its_model_and_its_contract(again):
    G = tn.learn(tn.PDE(SQUARE), [1, x], 1e-3)
    H = again(G)
    assert torch.equal(G(2 - x)(POINTS), H(2 - x)(POINTS))
    with pytest.raises(tn.AccuracyError, match="outside the family"):
        H(sp.sin(9 * y))


@pytest.mark.parametrize(
    "kind", [tn.PINN, tn.MODNet, tn.DecGreenNet, tn.DecGreenNetNL, tn.DecGreenNetTT]
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_model_and_its_history(kind, dtype, again):
    model = kind(SQUARE, hidden=[3], activation="sin").to(dtype)
    history = tn.train(model, tn.PDE(SQUARE), [x], method=tn.Training(torch.optim.Adam, steps=2))
    other, past = again((model, history))
    assert torch.equal(model(POINTS, x), other(POINTS, x)) and other.like.dtype == dtype
    assert (past.loss, past.validation, past.error) == (
        history.loss,
        history.validation,
        history.error,
    )


@pytest.mark.parametrize("pde", [tn.PDE(LINE), tn.PDE(LINE, 1 + t, bc=tn.Dirichlet(t))])
def test_a_trajectory_serves_new_times_alike(pde, again):
    trajectory, points = tn.evolve(pde, x * (1 - x), 1, tol=1e-4), LINE.sample(20)
    other = again(trajectory)
    assert all(
        torch.equal(trajectory.at(own)(points), other.at(own)(points)) for own in (1, 0.3, 1e-4)
    )


def test_a_trajectory_from_rough_data(again):
    pde, payoff, _ = evolution.basket(2)
    trajectory, points = tn.evolve(pde, payoff, 1, tol=2e-3), pde.domain.sample(20)
    assert torch.equal(again(trajectory).at(0.9)(points), trajectory.at(0.9)(points))


@given(st.floats(allow_nan=False, allow_infinity=False), st.fractions())
def test_formulas_keep_every_digit(number, fraction):
    expr = sp.Piecewise(
        (sp.Float(number) * sp.erf(x), (x < y) | (y > 0)), (sp.Max(x, fraction) * sp.pi, True)
    )
    assert formulas.read(json.loads(json.dumps(formulas.written(expr)))) == expr


def test_what_cannot_be_stored_is_refused_and_the_old_file_stays(tmp_path):
    tn.save([1, "one"], path := tmp_path / "kept")
    with pytest.raises(TypeError, match="diffusion is a callable"):
        tn.save(tn.green(tn.PDE(LINE, lambda p: 1 + p[:, 0])), path)
    with pytest.raises(TypeError, match="no place for a function"):
        tn.save({"f": lambda: 0}, path)
    assert tn.load(path) == [1, "one"] and list(tmp_path.iterdir()) == [path]


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("disk full")

    tn.save(1, path := tmp_path / "kept")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="disk full"):
        tn.save(2, path)
    assert tn.load(path) == 1 and list(tmp_path.iterdir()) == [path]


def test_every_truncation_and_every_altered_byte_is_caught(tmp_path):
    tn.save(tn.fit(x, LINE), path := tmp_path / "u")
    whole = path.read_bytes()
    for k in range(0, len(whole), 7):
        for broken in (whole[:k], whole[:k] + bytes([whole[k] ^ 1]) + whole[k + 1 :]):
            path.write_bytes(broken)
            with pytest.raises(ValueError, match=r"damaged|newer"):
                tn.load(path)


def test_a_newer_or_a_foreign_file_is_named(tmp_path):
    safetensors.torch.save_file({}, tmp_path / "new", {"tnpde": "99"})
    safetensors.torch.save_file({"w": torch.ones(1)}, tmp_path / "other")
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        tn.load(tmp_path / "new")
    with pytest.raises(ValueError, match="not one of tnpde's"):
        tn.load(tmp_path / "other")
    with pytest.raises(FileNotFoundError):
        tn.load(tmp_path / "none")


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("version-?.tnpde")), ids=lambda path: path.name
)
def test_each_format_version_still_opens(path):
    saved.check(tn.load(path))


@pytest.mark.parametrize("optimizer", saved.OPTIMIZERS)
def test_training_resumes_to_the_same_result(optimizer, tmp_path):
    def crash(history):
        if len(history) == 4:
            raise MemoryError

    with pytest.raises(MemoryError):
        saved.trained(optimizer, tmp_path / "state", crash)
    assert len(tn.load(tmp_path / "state").history) == 3
    resumed, history = saved.trained(optimizer, tmp_path / "state")
    whole, reference = saved.trained(optimizer)
    assert torch.equal(resumed, whole) and history.loss == reference.loss


def test_a_killed_process_resumes_and_another_problem_does_not(tmp_path):
    script = (
        "import os, sys; from tests.support.saved import trained;"
        "trained('adam', sys.argv[1], lambda own: len(own) == 5 and os.kill(os.getpid(), 9))"
    )
    root = Path(__file__).parents[2]
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "state"], cwd=root).returncode
    with pytest.raises(ValueError, match="another model, problem"):
        saved.trained("adam", tmp_path / "state", sources=[x])
    assert torch.equal(saved.trained("adam", tmp_path / "state")[0], saved.trained("adam")[0])
