"""``save`` and ``load``: one safetensors file, with a record of the objects in its metadata."""

import hashlib
import json
import os
import time
import uuid
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from tnpde.io import core_kinds, solver_kinds
from tnpde.io.records import Reader, Writer
from tnpde.solver.learning.loop import Progress

VERSION = 1
_KINDS = (*core_kinds.KINDS, *solver_kinds.KINDS)


def _checksum(record: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(record.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def save(obj: Any, path: str | os.PathLike[str]) -> None:
    """Write a function, a trajectory, a Green's function, a PDE, a model or a history; or lists,
    tuples and dicts of those. A file that is there is replaced only by a complete one."""
    path, write = Path(path).resolve(), Writer(_KINDS)
    try:
        record = json.dumps({"root": write(obj), "nodes": write.nodes})
    except TypeError as error:
        raise TypeError(f"This {type(obj).__name__} cannot be saved: {error}.") from None
    metadata = {"tnpde": str(VERSION), "record": record, "sha256": _checksum(record, write.tensors)}
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} to save {path.name} in.")
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with partial.open("wb") as file:
            file.write(safetensors.torch.save(write.tensors, metadata))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> Any:
    """What ``save`` wrote, on the CPU."""
    Path(path).open("rb").close()  # for the system's own error, if there is no such file
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names if "tnpde" in metadata}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, damaged or no tnpde file: {error}.") from None
    version, record = metadata.get("tnpde", ""), metadata.get("record", "")
    if not version.isdecimal():
        raise ValueError(f"{path} is a safetensors file, but not one of tnpde's, or it is damaged.")
    if int(version) > VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than {VERSION}. Upgrade tnpde."
        )
    if int(version) < 1 or metadata.get("sha256") != _checksum(record, tensors):
        raise ValueError(f"{path} was altered or damaged: its checksum does not match.")
    try:
        content = json.loads(record)
        return Reader(_KINDS, content["nodes"], tensors)(content["root"])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{path} has a record that tnpde cannot rebuild: {error!r}.") from error


class Checkpoint:
    """A file in which training keeps its state, at most every so many ``seconds`` and at its end.
    If the file is there, training goes on from it, to the result that it would have reached."""

    def __init__(self, path: str | os.PathLike[str], seconds: float = 30.0) -> None:
        self.path, self.seconds, self._written = Path(path), seconds, time.monotonic()

    def read(self) -> Progress | None:
        if not self.path.exists():
            return None
        if not isinstance(progress := load(self.path), Progress):
            raise ValueError(f"{self.path} holds a {type(progress).__name__}, not a checkpoint.")
        return progress

    @property
    def due(self) -> bool:
        return time.monotonic() - self._written >= self.seconds

    def write(self, progress: Progress) -> None:
        save(progress, self.path)
        self._written = time.monotonic()
