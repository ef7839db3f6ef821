import numpy as np
import pytest
import sympy as sp
import torch
from numpy.testing import assert_allclose
from tensorly.tt_matrix import TTMatrix

import tnpde as tn
from benchmarks.catalogue.families import waves
from benchmarks.catalogue.references import product_error, torsion, true_error
from benchmarks.catalogue.stationary import cube

BOX, (x, y, z) = cube(3)


def test_one_green_serves_unseen_sources():
    box, rng = cube(20)[0], np.random.default_rng(0)
    sources, shapes = zip(*(waves(box, rng) for _ in range(3)), strict=True)
    solutions = tn.green(tn.PDE(box), tol=1e-8)(list(sources))
    assert max(map(product_error, solutions, shapes)) < 1e-8


def test_refining_changes_no_earlier_result():
    G, points = tn.green(tn.PDE(BOX)), BOX.sample(9)
    u = G(1)
    before, size = u(points), G.features[0].size
    fast = sp.sin(60 * sp.pi * x) * sp.sin(sp.pi * y) * sp.sin(sp.pi * z)
    assert true_error(G(fast), fast / (3602 * sp.pi**2)) < 1e-6
    assert G.features[0].size > size
    assert torch.equal(u(points), before)


def test_with_boundary_data_it_is_affine():
    G = tn.green(tn.PDE(BOX, 1 + x * y, bc=tn.Dirichlet(x + z)), tol=1e-5)
    zero, one, two = G([0, y, 2 * y])
    assert float((two - 2 * one + zero).norm() / one.norm()) < 4e-5
    assert zero([[1, 0.3, 0.5]]).item() == pytest.approx(1.5)


def test_a_failure_in_a_list_loses_nothing():
    with pytest.raises(tn.AccuracyError, match="Source 1") as caught:
        tn.green(tn.PDE(BOX))([1, sp.sin(1e6 * x), 1])
    assert true_error(caught.value.best[0], torsion(BOX)) < 1e-6


@pytest.mark.parametrize("advection", [None, [3, -1, 0]])
def test_the_exported_operator_solves(advection):
    G, points = tn.green(tn.PDE(BOX, [1, 2, 1 + z], advection, 1), tol=1e-4), BOX.sample(20)
    exact = G(x * y)(points)
    operator, factors = G.to_tensorly(), G.to_tensorly("cp").factors
    assert isinstance(operator, TTMatrix)
    ((nodes, weights), *_) = tn.Grid.gauss(BOX, 2000).rules
    state, terms = torch.ones(20, 1).double(), 1
    for k, (features, core, flat) in enumerate(
        zip(G.features, operator.factors, factors, strict=True)
    ):
        load = (weights * nodes[:, 0] ** (k < 2)) @ features.values(nodes)
        values = features.values(points[:, [k]])
        state = torch.einsum("pr,pm,rmns,n->ps", state, values, core, load)
        terms = terms * torch.einsum("pm,mnk,n->pk", values, flat.view(*core.shape[1:3], -1), load)
    assert_allclose(state[:, 0], exact, atol=1e-4 * float(exact.max()))
    assert_allclose(terms.sum(1), state[:, 0], rtol=1e-9)


def test_a_large_export_is_refused_before_it_is_made():
    G = tn.green(tn.PDE(cube(1000)[0]))
    u = G(1)
    assert len(u.to_tensorly("cp").factors) == 1000
    with pytest.raises(ValueError, match="format='cp'"):
        G.to_tensorly()


def test_a_method_of_ones_own():
    class Twice:
        def prepare(self, pde, tol, device, seed):
            solve = tn.Galerkin().prepare(pde, tol / 2, device, seed)
            return lambda source, report: solve(source, report).with_estimate(tol)

    u = tn.solve(tn.PDE(BOX), 1, 1e-3, method=Twice())
    assert true_error(u, torsion(BOX)) < u.error_estimate == 1e-3
    with pytest.raises(TypeError, match="method must be"):
        tn.solve(tn.PDE(BOX), 1, method="galerkin")
