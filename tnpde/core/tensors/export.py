"""Trains as TensorLy tensors. No backend is switched, and gradients stay intact."""

import math
from collections.abc import Iterable, Sequence

from tensorly.cp_tensor import CPTensor
from tensorly.tt_matrix import TTMatrix
from tensorly.tt_tensor import TTTensor
from torch import Tensor

from tnpde.core.limits import MAX_BYTES
from tnpde.core.tensors.train import Train


def check_format(format: str) -> None:
    if format not in ("tt", "cp"):
        raise ValueError(f"format must be 'tt' or 'cp', not {format!r}.")


def check_size(shapes: Iterable[Sequence[int]], remedy: str) -> None:
    """Refuse an export past the memory limit, before any of it is made."""
    size = 8 * sum(math.prod(shape) for shape in shapes)
    if size > MAX_BYTES:
        raise ValueError(
            f"These cores would take {size / 2**30:.3g} GiB, past the memory limit of "
            f"{MAX_BYTES / 2**30:g} GiB. {remedy}"
        )


def _spread(train: Train) -> list[Tensor]:
    """The cores, each with an equal share of its term's weight."""
    share = (train.log_weights / len(train.cores)).exp()[:, None, None, None]
    return [core * share for core in train.cores]


def _block_diagonal(train: Train) -> list[Tensor]:
    cores = []
    for site, core in enumerate(_spread(train)):
        terms, r, n, s = core.shape
        if len(train.cores) == 1:
            cores.append(core.sum(0))
        elif site == 0:
            cores.append(core.permute(1, 2, 0, 3).reshape(1, n, terms * s))
        elif site == len(train.cores) - 1:
            cores.append(core.reshape(terms * r, n, 1))
        else:
            dense = core.permute(1, 2, 3, 0).diag_embed(dim1=0, dim2=3)
            cores.append(dense.reshape(terms * r, n, terms * s))
    return cores


def to_tt(train: Train) -> TTTensor:
    return TTTensor(_block_diagonal(train))


def to_tt_matrix(train: Train) -> TTMatrix:
    """A train whose modes are flattened square matrices."""
    cores = _block_diagonal(train)
    return TTMatrix([core.unflatten(1, (math.isqrt(core.shape[1]), -1)) for core in cores])


def to_cp(train: Train) -> CPTensor:
    if max(train.ranks) > 1:
        raise ValueError(
            f"format='cp' needs a sum of products, but this train has dense bonds of rank "
            f"{max(train.ranks)}. Use format='tt'."
        )
    factors = [core[:, 0, :, 0].T for core in _spread(train)]
    return CPTensor((train.log_weights.new_ones(train.terms), factors))
