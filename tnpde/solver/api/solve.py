"""``solve``: the solution of a stationary problem for one source."""

from typing import Any

from tnpde.core.context import isolated
from tnpde.core.fields.field import as_field
from tnpde.core.functions.function import Function
from tnpde.solver.api.green import green
from tnpde.solver.api.methods import Method
from tnpde.solver.problems.pde import PDE


@isolated()
def solve(
    pde: PDE,
    source: Any = 0,
    tol: float = 1e-6,
    *,
    guess: Any = None,
    values: Any = None,
    method: Method | None = None,
    device: Any = None,
    progress: bool | None = None,
    seed: int = 0,
) -> Function:
    """The solution of a PDE for one source. With a nonlinearity it is the one on the branch from
    N = 0, or the one that Newton's method reaches from the field ``guess``."""
    if isinstance(source, list | tuple):
        raise TypeError(
            f"solve takes one source, not the list {source!r:.60}. Use green(pde)(sources)."
        )
    solver = green(
        pde, tol, values=values, method=method, device=device, progress=progress, seed=seed
    )
    start = (
        None
        if guess is None
        else as_field(guess.detach() if isinstance(guess, Function) else guess, pde.box, "guess")
    )
    return solver.solve(as_field(source, pde.box, "The source"), start)
