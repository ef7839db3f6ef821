"""How domains, features, functions, fields and models are taken apart and rebuilt."""

from typing import Any

import torch

from tnpde.core.fields.field import BlackBox, Expression, Slope, Stored
from tnpde.core.functions.expansion import Expansion
from tnpde.core.functions.function import Function
from tnpde.core.functions.guarantee import Verdict
from tnpde.core.functions.on_mesh import MeshExpansion
from tnpde.core.functions.separated import Separated
from tnpde.core.kernels.dense import PINN, DecGreenNetNL, MODNet
from tnpde.core.kernels.low_rank import DecGreenNet, DecGreenNetTT
from tnpde.core.kernels.model import Model
from tnpde.core.kernels.neural_train import NeuralTrain
from tnpde.core.spaces.basis import Basis, Plain
from tnpde.core.spaces.box import Axis, Box, Face
from tnpde.core.spaces.features import Combination, Fourier, Legendre, legendre_on
from tnpde.core.spaces.fem.cells import Cells
from tnpde.core.spaces.fem.mesh import Mesh
from tnpde.core.spaces.fem.patches import Derived, Patches
from tnpde.core.spaces.grids import Grid, Rule
from tnpde.core.spaces.laws import Law
from tnpde.core.spaces.networks import MLP, Perceptron
from tnpde.core.spaces.parameters import Parameters
from tnpde.core.spaces.partition import Partition
from tnpde.core.tensors.train import Train
from tnpde.io.records import Kind, kind


def _law_parts(law: Law) -> dict[str, Any]:
    if not isinstance(law.key, tuple):
        raise TypeError(
            f"it holds the law {law.key!r:.60}, which is not one of scipy.stats by name"
        )
    return {"name": law.key[0], "shapes": law.key[1:], "span": law.span}


def _law(name: str, shapes: tuple[float, ...], span: tuple[float, float]) -> Law:
    import scipy.stats

    if not isinstance(family := getattr(scipy.stats, name), scipy.stats.rv_continuous):
        raise ValueError(f"{name} is no distribution")
    return Law((name, *shapes), family(*shapes), span)


def _mesh_parts(mesh: Mesh) -> dict[str, Any]:
    return {"points": mesh.skfem.p, "cells": mesh.skfem.t, "boundaries": mesh.boundaries}


def _mesh(points: Any, cells: Any, boundaries: dict[str, Any]) -> Mesh:
    import skfem

    simplices = (skfem.MeshLine1, skfem.MeshTri1, skfem.MeshTet1)[len(points) - 1]
    return Mesh(simplices(points, cells).with_boundaries(boundaries), seams="keep")


def _function_parts(u: Function) -> dict[str, Any]:
    names = ("box", "features", "train", "groups", "error_estimate", "evaluations", "history")
    return {name: getattr(u, name) for name in names} | {
        "axes": u.axes,
        "verdict": u.guarantee.verdict(),
        "single": u.dtype == torch.float32,
    }


def _function(
    axes: list[int],
    single: bool,
    evaluations: int,
    history: Any,
    verdict: Verdict | None = None,
    **parts: Any,
) -> Function:
    parts.pop("on_mesh", None)  # version 1 had this, and no verdict
    u = Function(**parts, integrated=set(range(parts["box"].dim)) - set(axes))
    u.expansion.dtype = torch.float32 if single else torch.float64
    u.evaluations, u.history = evaluations, history
    if verdict is not None:
        u.guarantee = verdict.guarantee(u.expansion)
        u.evidence = u.guarantee.evidence
    return u


def _callable(field: BlackBox) -> dict[str, Any]:
    raise TypeError(
        f"{field.name[0].lower() + field.name[1:]} is a callable, and a file holds no code. Write "
        f"it in SymPy, or pass the Function that tn.fit makes of it"
    )


def _neural_train(groups: Any, networks: Any, heads: Any, log_scale: torch.Tensor) -> NeuralTrain:
    return NeuralTrain(groups, networks, heads, float(log_scale)).to(log_scale.dtype)


def _neural_train_parts(own: NeuralTrain) -> dict[str, Any]:
    networks = [network.frozen() for network in own.networks]
    return {
        "groups": own.groups,
        "networks": networks,
        "heads": list(own.heads),
        "log_scale": own.log_scale,
    }


def _model(stored: str, type_: type[Model], *names: str) -> Kind:
    def parts(model: Model) -> dict[str, Any]:
        options = {name: getattr(model.architecture, name) for name in ("activation", "raw_inputs")}
        return {
            "box": model.box,
            "options": options | {"boundary": model.boundary},
            "own": {name: getattr(model, name) for name in ("faces", "points_at_once", *names)},
            "trained": {name: own.requires_grad for name, own in model.named_parameters()},
            "single": model.like.dtype == torch.float32,
        }

    def build(box: Box, options: Any, own: Any, trained: Any, single: bool) -> Model:
        model = type_.__new__(type_)
        Model.__init__(model, box, **options)
        for name in ("faces", "points_at_once", *names):
            value = own[name]
            setattr(
                model, name, torch.nn.Parameter(value) if isinstance(value, torch.Tensor) else value
            )
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(trained[name])
        return model.float() if single else model

    return Kind(stored, (type_,), parts, build)


_LOW_RANK = ("trunk", "branch", "grid", "bias", "source_tol")
KINDS = (
    Kind("Law", (Law,), _law_parts, _law),
    kind("Axis", Axis, "symbol interval law random"),
    kind("Face", Face, "axis side"),
    Kind("Box", (Box,), lambda box: {"axes": box.axes}, Box.of),
    Kind("Parameters", (Parameters,), lambda box: {"axes": box.axes}, Parameters.of),
    Kind("Mesh", (Mesh,), _mesh_parts, _mesh),
    kind("Cells", Cells, "corners"),
    kind("Partition", Partition, "breaks degrees corners law"),
    kind("Rule", Rule, "nodes weights"),
    kind("Grid", Grid, "box groups rules"),
    Kind("Legendre", (Legendre,), lambda own: {"partition": own.partitions[0]}, legendre_on),
    kind("Fourier", Fourier, "modes"),
    kind("Combination", Combination, "inner matrix", also=(Basis, Plain)),
    kind("Perceptron", Perceptron, "layers activation faces span"),
    Kind(
        "Patches",
        (Patches,),
        lambda own: {"cells": own.meshes[0], "degree": own.degree, "table": own.table},
        Patches,
    ),
    kind("Derived", Derived, "parts matrix second total"),
    kind("Train", Train, "cores log_weights"),
    kind("Separated", Separated, "axes partitions train error"),
    kind("Expansion", Expansion, "box features train groups"),
    kind("MeshExpansion", MeshExpansion, "box features train groups"),
    kind("Verdict", Verdict, "tol values integral peaks companion"),
    Kind("Function", (Function,), _function_parts, _function),
    kind("Expression", Expression, "expr box name"),
    kind("Stored", Stored, "function box name"),
    kind("Slope", Slope, "field axis"),
    Kind("BlackBox", (BlackBox,), _callable, TypeError),
    Kind("MLP", (MLP,), lambda own: {"start": own.frozen()}, MLP),
    Kind("NeuralTrain", (NeuralTrain,), _neural_train_parts, _neural_train),
    _model("PINN", PINN, "network"),
    _model("MODNet", MODNet, "grid", "network", "head"),
    _model("DecGreenNetNL", DecGreenNetNL, "grid", "trunk", "branch", "output", "head"),
    _model("DecGreenNet", DecGreenNet, *_LOW_RANK),
    _model(
        "DecGreenNetTT", DecGreenNetTT, *_LOW_RANK, "rank_limits", "fixed_widths", "dense_trunk"
    ),
)
