"""The time of the general solver on boxes, with the error of each result.

Name parts of the rows' names to run only those. All but the arithmetic rate use the public
interface alone, so they can time another version of the package: put that first on the path.
"""

import time
from functools import partial

import numpy as np
import skfem
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tnpde as tn
from benchmarks.catalogue import demanding, evolution, stationary, uncertain
from benchmarks.catalogue.references import true_error
from benchmarks.catalogue.solvers import distance, graded
from benchmarks.reports.table import header, row, wanted

METHOD = tn.Galerkin(time_limit=300)


def solving(pde, source, tol):
    return partial(tn.solve, pde, source, tol, method=METHOD)


def known(build, tol=1e-6):
    pde, source, exact = build()
    return tol, solving(pde, source, tol), lambda u: true_error(u, exact)


def unknown(pde, tol=1e-6):
    """Nothing independent is as accurate. benchmarks/peers/trains.py measures a true error."""
    return tol, solving(pde, 1, tol), lambda u: ""


def oscillators(dim, width, tol, values_only=False):
    pde, exact = evolution.oscillators(dim, width)
    goal = {"goal": tn.Eigenvalues()} if values_only and hasattr(tn, "Eigenvalues") else {}
    run = partial(tn.eigs, pde, 1, tol, method=METHOD, **goal)
    return tol, run, lambda pairs: abs(pairs[0].item() / exact - 1)


def gaussian_well(tol=1e-4):
    pde, exact = demanding.gaussian_well()
    run = partial(tn.eigs, pde, 60, tol, method=METHOD)
    return tol, run, lambda pairs: max(abs(pairs[0][k].item() / v - 1) for k, v in exact.items())


def random(build, tol, edges=None):
    pde, diffusion = build()
    mesh = None if edges is None else skfem.MeshTri.init_tensor(edges, edges)
    return tol, solving(pde, 1, tol), lambda u: uncertain.field_error(u, pde, diffusion, mesh)


def evolving(pde, initial):
    return lambda: tn.evolve(pde, initial, 1, method=METHOD).at(1)


def phase_separation():
    pde, initial, value = demanding.phase_separation()
    return 1e-6, evolving(pde, initial), lambda u: abs(u([[0.5]]).item() - value)


def heated_block():
    pde, exact = demanding.heated_block()
    return 1e-6, evolving(pde, 0), lambda u: true_error(u, exact, 20_000)


def rotating_hill(dim, tol=1e-3, turn=2 * np.pi):
    pde, initial, exact = demanding.rotating_hill(dim)

    def run():
        return tn.evolve(pde, initial, turn, tol=tol, method=METHOD).at(turn)

    return tol, run, lambda u: true_error(u, exact(turn))


def medium(shape, tol):
    table, box = demanding.random_medium(*shape), tn.Box([(0, 1)] * len(shape))
    run = solving(tn.PDE(box, tn.Gridded(table, box, kind="cells")), 1, tol)
    if len(shape) == 1:
        return tol, run, lambda u: true_error(u, demanding.through_layers(table))
    return tol, run, lambda u: distance(u, *demanding.through_cells(table, 256 // shape[0]))


def one_value():
    """The second reading of a result: the first also surveys it."""
    pde, source, exact = stationary.constant_source(1000)
    u, points = tn.solve(pde, source, 1e-6), pde.box.sample(2, seed=1)
    u(points[:1])
    return 1e-6, lambda: u(points[1:]), lambda value: abs(value.item() / exact(points[1:])[0] - 1)


JOBS = {
    "C1 coupled torsion, tol=1e-4": lambda: unknown(demanding.coupled_torsion(), 1e-4),
    "C1 coupled torsion, default": lambda: unknown(demanding.coupled_torsion()),
    "coupled torsion, d=5": lambda: unknown(demanding.coupled_torsion(5)),
    "coupled torsion, d=20": lambda: unknown(demanding.coupled_torsion(20), 1e-4),
    "drift: swirl of speed 100": lambda: unknown(demanding.swirl(), 1e-3),
    "drift: swirl of speed 1,000": lambda: unknown(demanding.swirl(speed=1000), 1e-3),
    "drift: Taylor-Green vortex": lambda: unknown(demanding.taylor_green(), 1e-3),
    "drift: uncertain glazing": lambda: unknown(demanding.uncertain_glazing(), 1e-4),
    "drift: rotating hill, d=2": lambda: rotating_hill(2),
    "drift: rotating hill, d=3": lambda: rotating_hill(3),
    "stiff bump, d=4": lambda: unknown(demanding.stiff_bump()[0], 1e-2),
    "S12 coupled coefficients": lambda: known(stationary.coupled),
    "E2 oscillators, d=10": lambda: oscillators(10, 7, 1e-5),
    "E2 eigenvalue, d=10": lambda: oscillators(10, 7, 2e-9, values_only=True),
    "E2 eigenvalue, d=64": lambda: oscillators(64, 10, 1e-6, values_only=True),
    "U1 affine": lambda: random(uncertain.affine, 1e-4),
    "U2 lognormal": lambda: random(uncertain.lognormal, 1e-4),
    "long and indefinite": lambda: known(stationary.long_and_indefinite),
    "Dirichlet data, d=100": lambda: known(lambda: stationary.additive(100, lambda x: x**2), 1e-8),
    "one value, d=1000": one_value,
    "C2 phase separation": phase_separation,
    "C3 corner jump": lambda: known(stationary.corner_jump),
    "C4 heated block": heated_block,
    "C5 Gaussian well": gaussian_well,
    "C6 cookies": lambda: random(demanding.cookies, 1e-3, graded(np.arange(8) / 7, 2, 1)),
    "C7 Karhunen-Loève": lambda: random(demanding.karhunen_loeve, 1e-2),
    "C8 table of 500": lambda: medium((500,), 1e-8),
    "C8 32 × 32": lambda: medium((32, 32), 1e-4),
    "C8 256 × 256": lambda: medium((256, 256), 1e-3),
}


def arithmetic_rate(rank=60):
    """The products of one sweep on C1, over its whole time, beside those of ``torch.bmm``."""
    from tnpde.core.context import Context, Deadline
    from tnpde.core.functions.separated import Separated
    from tnpde.core.linalg.amen import AMEn
    from tnpde.core.spaces.hp import HpSpace
    from tnpde.core.spaces.partition import Partition
    from tnpde.solver.discretisation.tensor.sweeps import equations, first_guess
    from tnpde.solver.discretisation.tensor.tensor_product import TensorProduct

    class Counted(TorchDispatchMode):
        operations = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if function.overloadpacket.__name__ in ("mm", "bmm", "addmm", "addmm_"):
                self.operations += 2 * arguments[-2].numel() * arguments[-1].shape[-1]
            return function(*arguments, **options or {})

    def seconds(work):
        start = time.process_time()
        work()
        return time.process_time() - start

    hierarchy = TensorProduct(demanding.coupled_torsion().equation, 1e-8, Context()).hierarchy
    system = hierarchy.system([HpSpace(Partition.at([0.01, 0.1, 0.9, 0.99], 12))] * 10)
    load = system.load(Separated.constant())
    sweeper = AMEn(equations(system, load), first_guess(system, load), [rank] * 9, 0)
    sweep = partial(sweeper.sweep, 1e-9, Deadline())
    while sweeper.capped is None:
        sweep()
    with Counted() as counted:
        sweep()
    blocks = torch.randn(500, rank, rank, dtype=torch.float64)
    peak = 2 * 500 * rank**3 / min(seconds(lambda: torch.bmm(blocks, blocks)) for _ in range(9))
    header(f"C1 at rank {rank}: GFlop/s of a sweep", "Of torch.bmm")
    row(counted.operations / seconds(sweep) / 1e9, peak / 1e9)


def main():
    header("Problem", "tol", "Error", "Estimate", "Rank", "Seconds", "CPU seconds")
    tn.solve(demanding.coupled_torsion(3), 1, 1e-2)  # the first call pays for imports
    for name in filter(wanted, JOBS):
        if name.startswith("C8") and not hasattr(tn, "Gridded"):
            continue
        tol, run, judge = JOBS[name]()
        start = np.array([time.perf_counter(), time.process_time()])
        try:
            result = run()
        except tn.AccuracyError as refusal:
            result = refusal
        seconds = [f"{s:.3g}" for s in [time.perf_counter(), time.process_time()] - start]
        if isinstance(result, tn.AccuracyError):
            row(name, tol, f"refused: {result}", "", "", *seconds)
            continue
        u = result[1][0] if isinstance(result, tuple) else result
        figures = (u.error_estimate, max(u.ranks)) if isinstance(u, tn.Function) else ("", "")
        row(name, tol, judge(result), *figures, *seconds)
    if wanted("arithmetic rate"):
        arithmetic_rate()


if __name__ == "__main__":
    main()
