import pytest

import tnpde as tn

BOX = tn.Box([(0, 1), (-1, 1), (2, 5)])


@pytest.mark.parametrize(
    "grid, shape, error",
    [
        (tn.Grid.gauss(BOX, 3), (3, 3, 3), 1e-14),
        (tn.Grid.gauss(BOX, 3, [[0, 2], [1]]), (9, 3), 1e-14),
        (tn.Grid.sobol(BOX, 256, [[0, 2], [1]]), (256, 256), 2e-3),
        (tn.Grid.random(BOX, 10**5, [[0, 1, 2]]), (10**5,), 0.03),
    ],
)
def test_every_grid_integrates(grid, shape, error):
    ((nodes, weights),) = grid.flattened().rules
    assert grid.shape == shape
    assert float(weights.sum()) == pytest.approx(1)
    assert float(weights @ (nodes[:, 0] ** 4 * nodes[:, 1] * nodes[:, 2] ** 2)) == pytest.approx(
        1 / 30, rel=error
    )


def test_a_grid_too_large_to_hold_is_refused():
    box = tn.Box([(0, 1)] * 50)
    with pytest.raises(ValueError, match="memory limit"):
        tn.Grid.gauss(box, 10, [range(50)])
    with pytest.raises(ValueError, match="memory limit"):
        tn.Grid.gauss(box).flattened()
