"""tnpde beside torchTT's C++ AMEn, on five problems.

torchTT solves a linear system, and leaves the discretisation to its user. It is given the best
that we know: Galerkin matrices in the eigenfunctions of the Laplacian, on one element or on a
mesh graded to both ends, with the operator and the load as exact trains, and the load as its
first guess. Its time is that of ``amen_solve`` alone; the set-up, by our own assembly, is listed
apart. Our time includes set-up, refinement and the error estimate.

The coupled torsion problem has no closed form. Its reference is our solution to 1e-7, towards which
torchTT's solutions converge.
"""

import multiprocessing
import queue
import time
from functools import cache
from itertools import product

import numpy as np
import torch
import torchtt

import tnpde as tn
from benchmarks.catalogue import demanding
from benchmarks.catalogue import stationary as catalogue
from benchmarks.catalogue.references import torsion, true_error
from benchmarks.reports.figures import front, panels, save
from benchmarks.reports.table import header, row, timed, wanted
from tnpde.core.context import Context
from tnpde.core.fields.cross import Request
from tnpde.core.fields.field import as_field
from tnpde.core.functions.separated import relative_error
from tnpde.core.spaces.hp import HpSpace
from tnpde.core.spaces.partition import Partition
from tnpde.core.tensors.rounding import rounded
from tnpde.core.tensors.train import Train
from tnpde.solver.discretisation.tensor.tensor_product import TensorProduct

PATIENCE = 30  # seconds for one of the peer's runs


def constant_source(dim):
    box = tn.Box([(0, 1)] * dim)
    return tn.PDE(box), 1, torsion(box)


def sines():
    problem = tn.problems.sines(100)
    return problem.pde, problem.source, problem.solution


def coupled_torsion():
    return demanding.coupled_torsion(), 1, None


@cache
def _reference():
    return tn.solve(demanding.coupled_torsion(), 1, 1e-7, method=tn.Galerkin(time_limit=600))


def error(u, exact):
    if exact is None:
        return relative_error(u.separated, _reference().separated)
    return true_error(u, exact, 1000)


def graded(degree, levels):
    steps = 0.2 ** np.arange(1, levels + 1)
    return HpSpace(Partition.at([*steps, *(1 - steps)], degree))


def _peer(job, mesh, eps, preconditioner, results):
    pde, source = JOBS[job][0]()[:2]
    start = time.perf_counter()
    system = _system(pde, mesh)
    (load,) = system.load(as_field(source, pde.box, "g").separated(Request())).volume
    cores, log_scale = rounded(load, 1e-13).plain()
    eye = torch.eye(system.free[0], dtype=torch.float64)
    operator = torchtt.TT([core.dense(eye) for core in system.operator])
    right = torchtt.TT([c.contiguous() for c in cores])
    torch.manual_seed(0)
    setup = time.perf_counter() - start
    options = {"nswp": 40, "x0": right, "eps": eps, "preconditioner": preconditioner}
    solution, seconds = timed(torchtt.solvers.amen_solve, operator, right, **options)
    results.put((seconds, [core.numpy() for core in solution.cores], log_scale, setup))


def _system(pde, mesh):
    hierarchy = TensorProduct(pde.equation, 1e-10, Context()).hierarchy
    return hierarchy.system([graded(*mesh)] * pde.box.dim)


def peer(job, mesh, eps, preconditioner):
    """Its seconds, its error and its set-up, or None if it takes too long. It runs in a process of
    its own, since C++ cannot be interrupted."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tnpde", "torchtt"])
    results = context.Queue()
    process = context.Process(target=_peer, args=(job, mesh, eps, preconditioner, results))
    process.start()
    try:
        seconds, cores, log_scale, setup = results.get(timeout=PATIENCE)
    except queue.Empty:
        return None
    finally:
        process.kill()
    pde, _, exact = JOBS[job][0]()[:3]
    train = Train.of([torch.from_numpy(core) for core in cores], log_scale)
    return seconds, error(_system(pde, mesh).function(train), exact), setup


MESHES = [(32, 0), (64, 0), (6, 2), (8, 3)]
JOBS = {  # the problem, our tolerances, and the peer's degrees and levels, and its eps
    "-Δu = 1, d = 10": (
        lambda: constant_source(10),
        (1e-3, 1e-5, 1e-7, 1e-9),
        MESHES,
        (1e-3, 1e-5),
    ),
    "-Δu = 1, d = 50": (
        lambda: constant_source(50),
        (1e-2, 1e-4, 1e-6, 1e-8),
        MESHES,
        (1e-3, 1e-5),
    ),
    "coupled coefficients, d = 10": (
        catalogue.coupled,
        (1e-2, 1e-4, 1e-6, 1e-9),
        [(6, 0), (8, 0), (12, 0)],
        (1e-5, 1e-8, 1e-11),
    ),
    "coupled torsion, d = 10": (
        coupled_torsion,
        (1e-3, 3e-4, 1e-4, 1e-5, 3e-6),
        [(20, 0), (24, 0), (32, 0), (48, 0), (8, 2)],
        (3e-4, 1e-4, 1e-5),
    ),
    "sines, d = 100": (
        sines,
        (1e-3, 1e-6, 1e-9, 1e-12),
        [(17, 0), (21, 0), (25, 0)],
        (1e-8, 1e-12),
    ),
}


def main():
    figure, axes = panels(len(JOBS))
    header("Problem", "Solver", "Settings", "Seconds", "Error", "Its set-up")
    tn.solve(*constant_source(2)[:2])  # the first call in a process pays for imports
    for (job, (build, tols, meshes, epsilons)), panel in zip(JOBS.items(), axes, strict=True):
        if not wanted(job):
            continue
        ours, theirs = [], []
        for tol in tols:
            pde, source, exact = build()[:3]
            u, seconds = timed(tn.solve, pde, source, tol)
            ours.append((seconds, error(u, exact)))
            row(job, "tnpde", f"tol={tol:g}", *ours[-1], "")
        for mesh, eps in product(meshes, epsilons):
            result = peer(job, mesh, eps, "c")
            theirs += [result[:2]] if result else []
            row(
                job,
                "torchTT",
                f"degree {mesh[0]}, {mesh[1]} levels, eps={eps:g}",
                *(result or (f"over {PATIENCE}", "", "")),
            )
        front(panel, ours, "tnpde")
        front(panel, theirs, "torchTT")
        panel.set(title=job, xlabel="seconds", ylabel="relative L2 error")
    save(figure, "trains")


if __name__ == "__main__":
    main()
