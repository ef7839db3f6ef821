"""Peak memory and time of the two contractions, against dimension, points an axis, and rank."""

from typing import ClassVar

import sympy as sp
import torch

import tnpde as tn
from tnpde.core.fields.cross import Request
from tnpde.core.fields.field import as_field
from tnpde.core.kernels.contraction import Full, Separable

from .memory import peak_array_bytes, peak_bytes, peak_cuda_bytes

BUDGET = 2**24


def around(base, *changes):
    """A base case ``(d, p, r)``, and those that differ from it in one entry."""
    cases = ((*base[:k], value, *base[k + 1 :]) for k, own in enumerate(changes) for value in own)
    return sorted({base, *cases})


class _Contraction:
    param_names: ClassVar = ["(d, p, r)"]
    rounds, number, repeat, warmup_time, timeout = 1, 1, 2, 0, 120

    def setup(self, case):
        dim, points, rank = case
        box = tn.Box([(0, 1)] * dim)
        grid = tn.Grid.gauss(box, points)
        self.branch = tn.DecGreenNetTT(box, rank=rank, ranks=rank, grid=grid).branch
        self.contraction = self.build(box, grid)
        self.time_forward(case)  # plans are made once

    def time_forward(self, case):
        with torch.no_grad():
            self.contraction(self.branch)

    def time_backward(self, case):
        self.branch.zero_grad()
        self.contraction(self.branch).sum().backward()

    def track_forward_bytes(self, case):
        return peak_bytes(lambda: self.time_forward(case))

    def track_backward_bytes(self, case):
        return peak_bytes(lambda: self.time_backward(case))

    track_forward_bytes.unit = track_backward_bytes.unit = "bytes"


class SeparableContraction(_Contraction):
    base = (10, 64, 16)
    cases = around(base, (100, 1000), (16, 256, 1024), (4, 32, 64))
    params: ClassVar = [cases]

    def build(self, box, grid):
        source = as_field(sp.Mul(*(1 + x for x in box.x)), box, "g")
        return Separable(source.separated(Request()), grid)


class FullContraction(_Contraction):
    base = (4, 16, 8)
    cases = around(base, (3, 5, 6), (8, 32, 48), (2, 32))
    params: ClassVar = [[(d, p, r) for d, p, r in cases if p**d <= 2**20]]  # the plot has all

    def build(self, box, grid):
        return Full(as_field(lambda p: (2 + p.sum(1)).log(), box, "g"), grid, BUDGET)

    def track_share_of_budget(self, case):
        """Tensors and NumPy arrays together, backward pass included."""
        self.time_backward(case)
        peaks = (peak(lambda: self.time_backward(case)) for peak in (peak_bytes, peak_array_bytes))
        return sum(peaks) / BUDGET


class OnCuda:
    """Both contractions with their backward pass. asv skips this where there is no card."""

    param_names: ClassVar = ["contraction"]
    params: ClassVar = [["separable", "full"]]

    def setup(self, name):
        if not torch.cuda.is_available():
            raise NotImplementedError
        self.suite = SeparableContraction() if name == "separable" else FullContraction()
        self.suite.setup(self.suite.base)
        self.suite.branch.cuda()
        self.time_backward(name)

    def time_backward(self, name):
        self.suite.time_backward(self.suite.base)
        torch.cuda.synchronize()

    def track_cuda_bytes(self, name):
        return peak_cuda_bytes(lambda: self.time_backward(name))

    track_cuda_bytes.unit = "bytes"
