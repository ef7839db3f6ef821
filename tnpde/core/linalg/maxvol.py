"""The maximum-volume choice of pivots (maxvol), of Goreinov, Oseledets and others."""

import numpy as np
import torch
from torch import Tensor


def maxvol(matrix: Tensor) -> np.ndarray:
    """Rows of nearly the largest volume: the pivots of an LU factorisation, improved by swaps."""
    rows = np.arange(len(matrix))
    for k, swap in enumerate(torch.linalg.lu_factor(matrix)[1].tolist()):
        rows[[k, swap - 1]] = rows[[swap - 1, k]]
    rows = rows[: matrix.shape[1]]
    weights = torch.linalg.solve(matrix[rows], matrix, left=False).contiguous()
    for _ in range(len(rows)):
        row, column = divmod(int(weights.abs().argmax()), len(rows))
        if abs(weights[row, column]) < 1.2:
            break
        change = weights[row].clone()
        change[column] -= 1
        weights -= torch.outer(weights[:, column] / weights[row, column], change)
        rows[column] = row
    return rows
