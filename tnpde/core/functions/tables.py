"""A random function's values at all pairs of points and parameters, at the cost of their sum."""

import math

import numpy as np
import torch

from tnpde.core.functions.function import Function
from tnpde.core.functions.on_mesh import MeshExpansion
from tnpde.core.spaces import legendre
from tnpde.core.tensors.plans import contract


def tabulated(u: Function, space: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Values ``(N, M)`` for N points of space and M of the other axes, both in the unit box."""
    function, x, y = u.compact.to("cpu"), torch.from_numpy(space), torch.from_numpy(others)
    cores, log_scale = function.train.plain()
    sites, first = list(zip(cores, function.partitions, strict=True)), len(cores) - y.shape[1]
    right = y.new_ones(len(y), 1)
    for (core, part), column in zip(sites[first:][::-1], y.T.flip(0), strict=True):
        right = contract("rns,mn,ms->mr", core, legendre.evaluate(part, column), right)
    if isinstance(u.expansion, MeshExpansion):
        left = u.expansion.leading(x)
    else:
        left = x.new_ones(len(x), 1)
        for (core, part), column in zip(sites[:first], x.T, strict=True):
            left = contract("mr,mn,rns->ms", left, legendre.evaluate(part, column), core)
    return (left @ right.T).numpy() * math.exp(log_scale)
