"""How cost grows with the axes, the sources and the points; and rates beside ``torch.bmm``."""

import timeit
from functools import partial
from itertools import product

import numpy as np
import sympy as sp
import torch

import tnpde as tn
from benchmarks.reports.table import header, row, wanted
from benchmarks.suites.memory import peak_bytes
from tnpde.core.fields.field import as_field
from tnpde.core.functions.separated import Separated
from tnpde.core.kernels.contraction import Separable
from tnpde.core.spaces.partition import Partition
from tnpde.core.tensors.train import Train


def quickest(work, repeat=3):
    return min(timeit.repeat(work, number=1, repeat=repeat))


def tenfold(name, job, size, repeat=2):
    (short, small), (long, large) = (
        (quickest(work, repeat), peak_bytes(work) / 1e6) for work in (job(size), job(10 * size))
    )
    row(name, short, long, long / short, small, large, large / small)


def different_axes(dim, varying, smooth):
    """A constant source makes layers that thin as the axes grow in number. Sines make none."""
    rng = np.random.default_rng(0)
    box = tn.Box([(0, 1 + own) for own in rng.random(dim)])
    diffusion = [
        1 + own * (x if varying else 1) for own, x in zip(rng.random(dim), box.x, strict=True)
    ]
    waves = (sp.sin(sp.pi * x / float(high)) for x, high in zip(box.x, box.high, strict=True))
    source = sp.Mul(*waves) if smooth else 1
    return lambda: tn.solve(tn.PDE(box, diffusion), source)


def sources(count):
    box, rng = tn.Box([(0, 1)] * 20), np.random.default_rng(0)
    own = [sp.Mul(*(sp.sin(rng.uniform(1, 9) * x + 1) for x in box.x)) for _ in range(count)]
    green = tn.green(tn.PDE(box))
    green(own)
    return lambda: green(own)


def points(count):
    u = tn.solve(tn.PDE(tn.Box([(0, 1)] * 10)), 1)
    own = u.box.sample(count)
    return lambda: u(own)


def growth():
    header("Ten times", "Seconds", "then", "Ratio", "MB of tensors", "then", "Ratio")
    for smooth, varying in product((True, False), (False, True)):
        name = f"{'varying' if varying else 'constant'} diffusion, {'sines' if smooth else 'g = 1'}"
        job = partial(different_axes, varying=varying, smooth=smooth)
        tenfold(f"axes, from 100: {name}", job, 100, 1)
    tenfold("sources, from 10, at d = 20", sources, 10)
    tenfold("points, from 100,000, at d = 10", points, 100_000)


def random_train(dim, size, rank):
    rng, ranks = np.random.default_rng(0), [1, *[rank] * (dim - 1), 1]
    shapes = [(ranks[k], size, ranks[k + 1]) for k in range(dim)]
    train = Train.of(
        [torch.from_numpy(rng.standard_normal(own) / (size * rank) ** 0.5) for own in shapes]
    )
    return Separated(tuple(range(dim)), (Partition(degrees=(size - 1,)),) * dim, train)


def bmm_rate(batch, rows, inner, columns):
    first, second = (
        torch.ones(batch, *own, dtype=torch.float64) for own in ((rows, inner), (inner, columns))
    )
    out = first @ second
    count = max(1, 10**9 // (2 * batch * rows * inner * columns))
    return (
        2e-9
        * count
        * batch
        * rows
        * inner
        * columns
        / quickest(lambda: [torch.bmm(first, second, out=out) for _ in range(count)])
    )


def rates():
    """The operations counted are those of the formula's matrix products, as it is written."""
    header("Job", "Rank", "GFLOP/s", "torch.bmm", "Share", "MB of tensors")
    dim, size, count, box = 6, 32, 10**6, tn.Box([(0, 1)] * 6)
    own = box.sample(count)
    for rank in (32, 64):
        u = tn.Function.of(box, random_train(dim, size, rank))
        rate = 2e-9 * count * (dim - 2) * size * rank**2 / quickest(partial(u, own))
        peer = bmm_rate(1, 2**20 // (size * rank), rank, size * rank)
        row(
            "10⁶ values",
            rank,
            rate,
            peer,
            rate / peer,
            peak_bytes(lambda u=u: u(own[: count // 10])) / 1e6,
        )
    dim, nodes, box = 100, 64, tn.Box([(0, 1)] * 100)
    for rank in (32, 64, 128):
        model = tn.DecGreenNetTT(
            box, rank=rank, ranks=rank, hidden=[size - 1], grid=tn.Grid.gauss(box, nodes), trunk=[2]
        )
        for own_rank in (1, rank):
            summed = Separable(random_train(dim, size, own_rank), model.grid)

            @torch.no_grad()
            def work(summed=summed, model=model):
                return summed(model.branch)

            # Each site makes its core from the network's features, and then takes two products.
            flops = 2e-9 * (dim - 1) * nodes * rank * (size * rank + own_rank * (rank + own_rank))
            rate, peer = flops / quickest(work, 5), bmm_rate(rank, nodes, size, rank)
            row(
                f"contraction, source of rank {own_rank}",
                rank,
                rate,
                peer,
                rate / peer,
                peak_bytes(work) / 1e6,
            )


def steps():
    """The paper's Table 1 sizes, on a grid of 200 by 200, with the trunk held still."""
    header("A step of the branch", "Milliseconds", "MB of tensors")
    problem, results = tn.problems.bubble(), []
    box, own = problem.pde.domain, problem.pde.domain.sample(1024)
    for kind in (tn.DecGreenNet, tn.DecGreenNetTT):
        model = kind(box, rank=16, hidden=[64, 64], trunk=[16], grid=tn.Grid.gauss(box, 200))
        optimizer = torch.optim.Adam(model.branch.parameters())
        prepared = [model.prepare(as_field(problem.source, box, "g"))]
        with torch.no_grad():
            trunk, exact = model.trunk(own)[0], problem.exact(own)

        def step(model=model, optimizer=optimizer, prepared=prepared, trunk=trunk, exact=exact):
            optimizer.zero_grad()
            (trunk @ model.encode(prepared)[0] - exact).square().mean().backward()
            optimizer.step()

        results.append(np.array([1e3 * quickest(step, 20), peak_bytes(step) / 1e6]))
        row(kind.__name__, *results[-1])
    row("ratio", *results[0] / results[1])


if __name__ == "__main__":
    for job in (steps, rates, growth):
        if wanted(job.__name__):
            job()
