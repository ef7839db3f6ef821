import numpy as np
import pytest
import sympy as sp
import torch
from numpy.testing import assert_allclose

import tnpde as tn
from benchmarks.catalogue.comparisons import reaction_diffusion
from benchmarks.catalogue.families import moving_peaks, peak, widening_peaks
from benchmarks.catalogue.references import flux, numeric, true_error
from benchmarks.catalogue.solvers import distance
from benchmarks.catalogue.stationary import cube, made


def same(G, source):
    points = G.pde.domain.sample(50)
    answer = G(source)(points)
    return (G.model(points, source) - answer).norm() <= 1e-11 * answer.norm()


@pytest.mark.parametrize("dim, tol", [(2, 1e-6), (3, 1e-6), (4, 1e-6), (100, 1e-5)])
def test_the_papers_sines(dim, tol):
    problem = tn.problems.sines(dim)
    G = tn.learn(problem.pde, [problem.source], tol)
    assert isinstance(G.model, tn.DecGreenNetTT)
    assert problem.errors(G(problem.source), 2000)[1] < tol
    assert same(G, problem.source)


def test_the_papers_family():
    unseen = tn.problems.bubble(15)
    G = tn.learn(unseen.pde, [tn.problems.bubble(a).source for a in range(10, 101, 10)])
    assert G.model.trunk.ranks[0] == 1
    assert unseen.errors(G(unseen.source))[1] < 1e-6


def test_unseen_members_are_solved_and_strangers_refused():
    family = widening_peaks()
    G = tn.learn(family.pde, family.sources, family.tol)
    for source, exact in family.unseen[:3]:
        assert true_error(G(source), exact, 500) < family.tol
    assert same(G, source)
    centres = np.linspace(0.35, 0.65, 8) + 1e-3 * np.eye(8)[0]  # the family's, with one moved
    stranger, exact = peak(family.pde.domain, 10, centres)
    with pytest.raises(tn.AccuracyError, match="outside the family") as caught:
        G(stranger)
    best = caught.value.best
    assert family.tol < true_error(best, exact, 500) < 0.01
    assert family.tol < best.error_estimate < 0.01


def test_a_family_of_high_rank():
    family = moving_peaks()
    G = tn.learn(family.pde, family.sources, family.tol)
    assert G.model.trunk.ranks[0] >= 20
    assert (
        max(true_error(G(source), exact, 500) for source, exact in family.unseen[:3]) < family.tol
    )


@pytest.mark.parametrize("kind, groups", [("root", None), ("log", [[0, 1], [2, 3]])])
@pytest.mark.slow
def test_reaction_diffusion_against_a_dense_reference(kind, groups):
    pde, source, reference = reaction_diffusion(kind)
    G = tn.learn(pde, [source], 1e-4, method=tn.Galerkin(groups=groups))
    assert len(G.model.branch.networks) == (2 if groups else 4)
    assert distance(G(source), *reference) < 1e-4
    assert same(G, source)


def test_groups_need_not_be_neighbours():
    box, (x, y, z) = cube(3)
    problem = made(
        box, x * (1 - x) * y * (1 - y) * z * (1 - z) * sp.exp(x * z + y), tn.Dirichlet(0)
    )
    u = tn.learn(problem.pde, [problem.source], 1e-3, method=tn.Galerkin(groups=[[z, x], [y]]))(
        problem.source
    )
    assert true_error(u, problem.exact) < 1e-3
    assert true_error(u + u, 2 * problem.exact) < 1e-3


def test_advection_and_boundary_data():
    box = tn.Box([(0, 1), (0, 2)])
    x, y = box.x
    base, a = sp.exp(x) + y**2, 1 + x * y
    bc = [
        tn.Dirichlet(base),
        (tn.Neumann(-flux(box, base, a, 1)), tn.Robin(2, flux(box, base, a, 1) + 2 * base)),
    ]

    def member(k):
        return made(
            box,
            base + 9 * x * (1 - x) * (y * (2 - y)) ** 2 * sp.cos(k * x),
            bc,
            diffusion=a,
            advection=[3, x],
        )

    G = tn.learn(member(0).pde, [member(k).source for k in np.linspace(0, 2, 8)], 1e-5)
    assert true_error(G(member(0.77).source), member(0.77).exact) < 1e-5
    assert same(G, member(0.77).source)


@pytest.mark.parametrize("length, size", [(1e-8, 1e8), (1e8, 1e-8)])
def test_any_scale_and_a_callable(length, size):
    box, (x, y) = cube(2, (0, length))
    problem = made(
        box, size * sp.cos(sp.pi * x / length) * sp.cos(sp.pi * y / length), tn.Neumann(0)
    )
    source = numeric(problem.source, box)
    assert true_error(tn.learn(problem.pde, [source])(source), problem.exact) < 1e-6


def test_the_kernel_is_the_projection_onto_the_family():
    box, (x, y) = cube(2, (0, 2))
    mode = sp.sin(sp.pi * x) * sp.sin(sp.pi * y)  # of unit norm
    G = tn.learn(tn.PDE.from_terms(box, [(1, {x: 2}), (1, {y: 2})]), [mode])
    p, q = box.sample(6), box.sample(6, seed=1)
    exact = -numeric(mode, box)(p) * numeric(mode, box)(q) / (2 * np.pi**2)
    assert_allclose(G.kernel(p, q).detach(), exact, atol=1e-7)
    state, columns = torch.ones(6, 1).double(), torch.cat([p.flip(1), q], 1) / 2
    for features, core, column in zip(G.features, G.to_tensorly().factors, columns.T, strict=True):
        state = torch.einsum("pr,pn,rns->ps", state, features.values(column[:, None]), core)
    assert_allclose(state[:, 0], exact, atol=1e-7)


def test_the_answer_comes_from_the_network_and_old_answers_stay():
    problem = tn.problems.sines(2)
    G = tn.learn(problem.pde, [problem.source])
    u = G(problem.source)
    with torch.no_grad():
        G.model.trunk.networks[0].biases[0].add_(0.01)
    assert problem.errors(u)[1] < 1e-6
    with pytest.raises(tn.AccuracyError):
        G(problem.source)


def test_a_tolerance_out_of_reach_leaves_the_best_green():
    problem = tn.problems.sines(2)
    with pytest.raises(tn.AccuracyError) as caught:
        tn.learn(problem.pde, [problem.source], 1e-20)
    assert problem.errors(lambda p: caught.value.best.model(p, problem.source))[1] < 1e-7


def test_nothing_to_learn():
    for sources, message in (([], "empty"), ([0], "nothing to learn")):
        with pytest.raises(ValueError, match=message):
            tn.learn(tn.problems.bubble().pde, sources)
