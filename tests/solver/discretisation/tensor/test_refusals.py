"""A hopeless problem ends in an error that says why, never in a poor answer."""

import numpy as np
import pytest
import sympy as sp
import torch

import tnpde as tn
from benchmarks.catalogue.references import torsion, true_error
from benchmarks.catalogue.stationary import coupled_operator, cube, made


def refusal(message, pde, source, tol=1e-6, **limits):
    with pytest.raises(tn.AccuracyError, match=message) as caught:
        tn.solve(pde, source, tol, method=tn.Galerkin(**limits))
    assert not isinstance(caught.value, ValueError)
    return caught.value.best


@pytest.mark.parametrize("excites", [True, False])
def test_resonance(excites):
    box, (x, y) = cube(2)
    source = 1 if excites else sp.sin(2 * sp.pi * x) * sp.sin(sp.pi * y)
    refusal("resonance", tn.PDE(box, reaction=-2 * np.pi**2), source)
    refusal("resonance", tn.PDE(box, reaction=-13 * np.pi**2), source)


def test_resonance_with_advection():
    refusal("resonance", tn.PDE(cube(2)[0], advection=[2, 0], reaction=-2 * np.pi**2 - 1), 1)


def test_close_to_resonance_is_solved():
    box, (x, y) = cube(2)
    u = sp.sin(sp.pi * x) * sp.sin(sp.pi * y)
    assert true_error(tn.solve(tn.PDE(box, reaction=-2 * np.pi**2 - 1e-4), u), -1e4 * u) < 1e-6


@pytest.mark.parametrize("dim", [1, 4])
def test_noise(dim):
    rng = np.random.default_rng(0)
    refusal(
        "source could be approximated only",
        tn.PDE(cube(dim)[0]),
        lambda p: rng.standard_normal(len(p)),
    )


def test_a_callable_that_samples_to_zero_is_not_taken_for_zero():
    refusal(
        "zero at every sample",
        tn.PDE(cube(50)[0]),
        lambda p: torch.exp(-1e5 * ((p - p.new(range(50)) / 50) ** 2).sum(1)),
    )


def test_a_tolerance_below_rounding_error_leaves_the_best_result():
    box, _ = cube(3)
    best = refusal("float64", tn.PDE(box), 1, tol=1e-20)
    assert true_error(best, torsion(box)) < best.error_estimate < 1e-8


@pytest.mark.parametrize("coupled", [False, True])
def test_the_rank_limit(coupled):
    box, x = cube(5)
    pde, source, exact = tn.PDE(box), 1, torsion(box)
    if coupled:
        exact = sum(sp.Mul(*(sp.sin(k * sp.pi * s) for s in x)) / k**3 for k in range(1, 5))
        pde, source, *_ = made(box, exact, **coupled_operator(x))
    best = refusal(r"bond \d reached max_rank=2", pde, source, max_rank=2)
    assert 1e-6 < true_error(best, exact) < 2 * best.error_estimate


def test_the_memory_limit(monkeypatch):
    box, x = cube(5)
    monkeypatch.setattr("tnpde.core.linalg.amen.MAX_BYTES", 2**20)
    refusal("reached the memory limit at rank", tn.PDE(box, **coupled_operator(x)), 1, 1e-8)


def test_the_time_limit():
    box, x = cube(10)
    refusal("time_limit", tn.PDE(box, **coupled_operator(x)), 1, 1e-12, time_limit=0.5)


def test_too_many_wavelengths():
    box, (x,) = cube(1)
    refusal("oscillates too fast|basis functions", tn.PDE(box), sp.sin(1e5 * x))
    refusal("basis functions", tn.PDE(box, reaction=-1e10), 1)


def test_a_ridge_too_thin_to_resolve_is_not_overlooked():
    box, (x, y) = cube(2)
    refusal("does not follow the axes", tn.PDE(box), 1 + 1e5 * sp.exp(-1e10 * (x - y) ** 2), 1e-3)


@pytest.mark.parametrize(
    "tol, error",
    [(0, ValueError), (-1, ValueError), (np.nan, ValueError), (2, ValueError), ("1e-6", TypeError)],
)
def test_a_wrong_tolerance(tol, error):
    with pytest.raises(error, match="tol"):
        tn.solve(tn.PDE(cube(1)[0]), 1, tol)


def test_too_many_different_operators_are_refused_before_they_are_built(monkeypatch):
    monkeypatch.setattr("tnpde.solver.discretisation.tensor.system.MAX_OPERATOR_BYTES", 2**20)
    box = tn.Box([(0, 1)] * 20)
    tn.solve(tn.PDE(box, [1 + k for k in range(20)]), 1)
    tn.solve(tn.PDE(box, [1 + x for x in box.x]), 1)
    with pytest.raises(tn.AccuracyError, match="20 axes with different varying coefficients"):
        tn.solve(tn.PDE(box, [1 + k + x for k, x in enumerate(box.x)]), 1)
