"""The preconditioners for a strong coupled drift, on a flow in a cube in a basis of sines."""

import numpy as np
import pytest
import torch

from tnpde.core.context import Deadline
from tnpde.core.linalg.block_jacobi import BlockJacobi
from tnpde.core.linalg.kronecker import KroneckerInverse
from tnpde.core.linalg.local import LocalSystem
from tnpde.core.linalg.local_solver import LocalSolver
from tnpde.core.linalg.modal import ModalSystem
from tnpde.core.linalg.pencil import Pencil
from tnpde.core.tensors.mpo import Block, SparseCore


def on_a_line(size):
    """The mass, stiffness, derivative and position matrices, in a random orthonormal basis."""
    nodes, weights = np.polynomial.legendre.leggauss(4 * size)
    x, waves = (nodes[:, None] + 1) / 2, np.pi * np.arange(1, size + 1)
    turn = np.linalg.qr(np.random.default_rng(size).standard_normal((size, size)))[0]
    values, slopes = np.sin(waves * x) @ turn, waves * np.cos(waves * x) @ turn
    pairs = (values, values), (slopes, slopes), (values, slopes), (values, (x - 0.5) * values)
    return [torch.from_numpy(test.T @ (weights[:, None] * trial)) for test, trial in pairs]


def flow(shape, rotations, scale=1.0):
    """The Laplacian, plus a rotation at a given speed in each of some planes."""
    lines = [on_a_line(size) for size in shape]
    terms = [(1.0, [int(k == leg) for k in range(3)]) for leg in range(3)]
    for (i, j), speed in rotations.items():
        for sign, along, across in ((1, i, j), (-1, j, i)):
            terms.append((sign * speed, [2 * (k == along) + 3 * (k == across) for k in range(3)]))
    left, middle, right = (torch.stack([lines[k][t[k]] for _, t in terms]) for k in range(3))
    blocks = (
        Block(slice(k, k + 1), slice(k, k + 1), scale * weight, middle[k][None, :, :, None])
        for k, (weight, _) in enumerate(terms)
    )
    system = LocalSystem(left, SparseCore(len(terms), len(terms), tuple(blocks)), right)
    inverse = KroneckerInverse(tuple(Pencil(scale * line[1]) for line in lines), 0.0, False, False)
    return system, inverse


def noise(shape):
    return torch.from_numpy(np.random.default_rng(0).standard_normal(shape))


def steps_with(modal, inverse, load):
    calls = []

    def counted(x):
        calls.append(None)
        return inverse(x)

    assert modal.solve(load, counted, 1e-3, 0.0, 900, Deadline())[1] == 0
    return len(calls)


@pytest.mark.parametrize("plane", [(0, 1), (1, 2), (0, 2)])
def test_the_steps_for_a_flow_in_a_plane_do_not_grow_with_its_speed(plane):
    shape, counts = (14, 15, 16), []
    for speed in (1e2, 1e4, 1e6):
        modal = ModalSystem(*flow(shape, {plane: speed}), 1e-9)
        inverse = modal.on_plane()
        assert tuple(inverse.legs) == plane
        counts.append(steps_with(modal, inverse, noise(shape)))
    assert max(counts) <= 12


def test_a_flow_through_all_three_legs_has_no_plane_and_its_coarse_space_saves_steps():
    shape = (14, 15, 16)
    modal = ModalSystem(*flow(shape, {(0, 1): 500.0, (1, 2): 400.0}), 1e-3)
    assert modal.on_plane() is None
    load = modal.system.left.new_ones(shape).double()
    plain = steps_with(modal, lambda x: x / modal.sums, load)
    assert steps_with(modal, modal.two_level, load) < 0.7 * plain


@pytest.mark.parametrize("legs", [[0], [1], [2], [0, 1], [1, 2], [0, 2]])
def test_block_jacobi_inverts_a_system_that_is_diagonal_on_the_other_legs(legs):
    shape = (4, 5, 6)
    system, inverse = flow(shape, {tuple(legs): 300.0} if len(legs) == 2 else {})
    found = BlockJacobi(system, inverse.pencils, legs)(system(noise(shape)))
    assert (found - noise(shape)).norm() < (1e-10 if len(legs) == 2 else 0.05) * found.norm()


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
@pytest.mark.parametrize("reduction", [1e-3, 1e-9])
@pytest.mark.parametrize("rotations", [{(0, 1): 3000.0}, {(0, 1): 400.0, (1, 2): 300.0}])
def test_the_solver_agrees_with_a_dense_solve_in_any_units(rotations, reduction, scale):
    shape, solver = (11, 12, 13), LocalSolver(long_waves=True)
    system, inverse = flow(shape, rotations, scale)
    load = scale * noise(shape)
    exact = torch.linalg.solve(system.dense(shape[1]), load.flatten()).view(shape)
    for _ in range(2):  # the second starts with what served the first
        update, left = solver.solve(0, system, inverse, load, reduction, 0.0, Deadline())
        assert left == 0 and update.dtype == torch.float64
        assert (update - exact).norm() < 30 * reduction * exact.norm()


def test_a_preconditioner_diagonalises_a_drift_whose_own_eigenvectors_are_useless():
    size = 60
    ones = torch.ones(size, dtype=torch.float64)  # central differences, at a cell Péclet number 0.6
    pencil = Pencil((2 * ones).diag() - (0.7 * ones[1:]).diag(1) - (1.3 * ones[1:]).diag(-1))
    assert np.linalg.cond(np.linalg.eig(pencil.stiffness.numpy())[1]) > 1e6
    assert pencil.eigen is not None
    x = noise((size,) * 3)
    image = sum(torch.tensordot(pencil.stiffness, x, ([1], [k])).movedim(0, k) for k in range(3))
    for exact, error in ((True, 1e-8), (False, 0.2)):
        found = KroneckerInverse((pencil,) * 3, 0.0, True, exact)(image)
        assert (found - x).norm() < error * x.norm()


def test_float32_is_given_up_where_a_user_has_made_it_coarser():
    def dtype():
        return ModalSystem(*flow((4, 5, 6), {}), 1e-2).sums.dtype

    with torch.autocast("cpu"):
        assert dtype() == torch.float64
    torch.set_float32_matmul_precision("medium")
    try:
        assert dtype() == torch.float64
    finally:
        torch.set_float32_matmul_precision("highest")
    assert dtype() == torch.float32
