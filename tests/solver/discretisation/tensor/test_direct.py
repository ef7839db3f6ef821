"""Sparse direct solves on one and two axes."""

import numpy as np
import pytest
import sympy as sp
import torch
from hypothesis import given
from hypothesis import strategies as st

import tnpde as tn
from benchmarks.catalogue import demanding
from benchmarks.catalogue.references import true_error
from benchmarks.catalogue.solvers import distance
from tnpde.core.context import Context
from tnpde.core.fields.cross import Request
from tnpde.core.fields.field import as_field
from tnpde.core.spaces.hp import HpSpace
from tnpde.core.spaces.partition import Partition
from tnpde.core.tensors.rounding import factored
from tnpde.solver.discretisation.tensor.banded import BandedSystem
from tnpde.solver.discretisation.tensor.direct import banded
from tnpde.solver.discretisation.tensor.sweeps import solve_free
from tnpde.solver.discretisation.tensor.tensor_product import TensorProduct

SQUARE = demanding.SQUARE
X, Y = SQUARE.x
OPERATORS = [
    tn.PDE(
        SQUARE,
        [[1 + X * Y, Y / 3], [Y / 3, 2]],
        [3 * Y, -2],
        sp.cos(X + Y),
        [(tn.Dirichlet(0), tn.Robin(1 + Y)), tn.Neumann(0)],
    ),
    tn.PDE(SQUARE, 2 + sp.sin(2 * sp.pi * X) * Y, [1, X], bc=[tn.Periodic(), tn.Neumann(0)]),
]
HIERARCHIES = [TensorProduct(pde.equation, 1e-8, Context()).hierarchy for pde in OPERATORS]


@given(st.sampled_from(HIERARCHIES), st.integers(0, 100), st.booleans())
def test_the_sparse_matrix_inverts_the_operator_train(hierarchy, seed, adjoint):
    rng = np.random.default_rng(seed)
    spaces = [HpSpace(Partition.at(rng.uniform(0.1, 0.9, 2), degree)) for degree in (2, 3)]
    system = hierarchy.system(spaces)
    system.banded = lambda: banded(hierarchy.layout, spaces)
    cores = [c.dense(torch.eye(n).double()) for c, n in zip(system.operator, system.free)]  # noqa: B905
    matrix = torch.einsum("amnb,bpqc->mpnq", *cores).flatten(2).flatten(0, 1)
    right = torch.from_numpy(rng.standard_normal(system.free))
    found = solve_free(system, factored(right), 1e-11, Context(), adjoint).train.dense()
    exact = torch.linalg.solve(matrix.T if adjoint else matrix, right.flatten())
    assert (found.flatten() - exact).norm() < 1e-9 * exact.norm()


def test_a_table_on_a_line():
    table, line = demanding.random_medium(500), tn.Box([(0, 1)])
    u = tn.solve(tn.PDE(line, tn.Gridded(table, line, kind="cells")), 1, 1e-8)
    assert true_error(u, demanding.through_layers(table)) < 1e-8


def test_a_floating_island_of_high_contrast_keeps_its_digits():
    table, line = np.ones(200), tn.Box([(0, 1)])
    table[60:130] = 1e9 * demanding.random_medium(70)
    u = tn.solve(tn.PDE(line, tn.Gridded(table, line, kind="cells")), 1, 1e-7)
    assert true_error(u, demanding.through_layers(table)) < 1e-7


def test_a_table_on_a_square():
    table = demanding.random_medium(16, 12)
    u = tn.solve(tn.PDE(SQUARE, tn.Gridded(table, SQUARE, kind="cells")), 1, 1e-3)
    points, weights, values = demanding.through_cells(table, 5)
    assert distance(u, points, weights, values) < 1e-3
    assert u.integral().item() == pytest.approx(weights @ values, rel=1e-3)


def test_an_insulated_table_has_the_solution_of_zero_mean():
    table, line = demanding.random_medium(300), tn.Box([(0, 1)])
    pde = tn.PDE(line, tn.Gridded(table, line, kind="cells"), bc=tn.Neumann())
    u, x = tn.solve(pde, line.x[0] - 0.5, 1e-8), np.linspace(0, 1, 301)
    exact = np.r_[0, np.cumsum(np.diff(x**2 / 4 - x**3 / 6) / table)]
    found = u(x[:, None]).numpy()
    assert found - found[0] == pytest.approx(exact, abs=1e-9)
    assert abs(u.integral().item()) < 1e-10


def test_an_interval_of_a_thousand_wavelengths():
    """Its ends and its source are not those of a wave alone."""
    line, k = tn.Box([(0, 6300)]), 1.0
    u = tn.solve(tn.PDE(line, reaction=-(k**2), bc=[(tn.Dirichlet(2), tn.Neumann(1))]), 1)
    weight = (1 + 3 * np.sin(6300)) / np.cos(6300)
    assert true_error(u, 3 * sp.cos(line.x[0]) + weight * sp.sin(line.x[0]) - 1, 500) < 1e-6


def test_a_resonance_of_a_long_interval_is_refused():
    with pytest.raises(tn.AccuracyError, match="eigenvalue"):
        tn.solve(tn.PDE(tn.Box([(0, 100 * sp.pi)]), reaction=-1), 1)


def test_many_states_of_a_coupled_potential():
    box = tn.Box([(-6, 6)] * 2)
    x, y = box.x
    values, functions = tn.eigs(tn.PDE(box, reaction=2 * (x**2 + y**2) + 2 * x * y), 6, 1e-4)
    levels = sorted((2 * m + 1) + 3**0.5 * (2 * n + 1) for m in range(6) for n in range(6))
    assert values.numpy() == pytest.approx(levels[:6], rel=1e-7)
    ground = 3**0.125 / np.pi**0.5 * sp.exp(-((x - y) ** 2 + 3**0.5 * (x + y) ** 2) / 4)
    assert true_error(functions[0], ground) < 1e-4


def test_a_periodic_square_of_one_element_whose_only_hat_is_the_constant():
    box = tn.Box([(0, 1)] * 2)
    problem = TensorProduct(tn.PDE(box, bc=tn.Periodic()).equation, 1e-8, Context())
    system = BandedSystem(problem.form, [Partition(degrees=(20,))] * 2, anchor=1.0)
    wave = as_field(sp.cos(2 * sp.pi * box.x[0]), box, "source").separated(Request())
    weights, _ = system.solve(system.load(wave, 0.0), 1e-10)
    exact = system.projected(wave) / (2 * np.pi) ** 2
    assert system.coefficients(weights) == pytest.approx(exact, abs=1e-10)
