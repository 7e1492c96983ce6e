"""An optimizer's waiting gradients in a checkpoint: writing them down, and planning their way back."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ckptkit.run.formats.tree import Node
from ckptkit.state import gradients, torch_private
from ckptkit.state.devices import accelerator
from ckptkit.state.devices.sharded import is_dtensor
from ckptkit.state.encode import Encoder
from ckptkit.state.placement import Placer
from ckptkit.state.plan import Plan, Stage
from ckptkit.state.table import Spread
from ckptkit.state.walk import Path, SavedObject, show

_ZEROS = "zeros"
"""Stands for a gradient that was zeroed in place. An optimizer steps with that, and not with None."""


def encode(encoder: Encoder, optimizer: Optimizer, about: dict[str, Any], path: Path) -> dict[str, Node]:
    """What an optimizer's node gains for its gradients. It also notes in `about` whether used ones are kept."""
    waiting, parameters = gradients.waiting(optimizer), gradients.parameters_of(optimizer)
    about["clears_gradients"] = len(waiting) == sum(each.grad is not None for each in parameters)
    if not waiting or "parameters" not in about:
        return {}
    has_values = _which_have_values(waiting)
    if has_values:
        encoder.features.add("gradients")
    encoder.table.scan_for_nan = False  # a scaler expects gradients to overflow

    def encode_one(position: int, gradient: Tensor) -> Node:
        value = _ZEROS if position not in has_values else _as_saved(gradient, parameters[position])
        return encoder.encode(value, (*path, "gradients", about["parameters"][position][0] or position))

    if encoder.table.spread is not Spread.PER_RANK:
        encoder.table.spread = Spread.UNKNOWN
    return {"gradients": encoder.mapping(waiting, path, encode_one)}


def plan_restore(
    plan: Plan, placer: Placer, optimizer: Optimizer, saved: SavedObject, partners: Mapping[int, Tensor], path: Path
) -> None:
    """Plan the optimizer's gradients. `partners` has the live parameters by their saved positions."""
    incoming = {}
    for position, value in (saved.gradients or {}).items():
        if (parameter := partners.get(position)) is not None and not plan.has_findings:
            incoming[id(parameter)] = _placed(plan, placer, value, parameter, path)

    def run() -> None:
        for parameter in gradients.parameters_of(optimizer):
            if (make := incoming.get(id(parameter))) is not None:
                _give(parameter, make())
                plan.given_gradients.append(parameter)
            elif saved.about.get("clears_gradients"):
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.detach().zero_()  # a captured CUDA graph may write there
        gradients.note_as_used(optimizer, but=incoming)

    plan.add(Stage.OPTIMIZERS, path, run)


def _which_have_values(waiting: Mapping[int, Tensor]) -> set[int]:
    """The positions of the gradients that are not all zeros. It waits only once for each device."""
    found, flags = set(), dict[torch.device, dict[int, Tensor]]()
    for position, gradient in waiting.items():
        # A DTensor is saved by all of its ranks or by none, and one rank can't tell that all parts are zeros.
        if type(gradient) is Tensor and not gradient.is_sparse:
            flags.setdefault(gradient.device, {})[position] = gradient.any()
        else:
            found.add(position)
    for on_device in flags.values():
        answers = torch.stack(list(on_device.values())).tolist()
        found.update(position for position, answer in zip(on_device, answers, strict=True) if answer)
    return found


def _as_saved(gradient: Any, parameter: Any) -> Any:
    """The gradient; or for a DTensor that is laid out unlike its parameter, as a partial sum is, this rank's part."""
    if not is_dtensor(gradient) or gradient.placements == parameter.placements:
        return gradient.detach()
    placements = [getattr(each, "dim", getattr(each, "reduce_op", None)) for each in gradient.placements]
    local = torch_private.local_tensor(gradient).detach()
    return {"local": local, "placements": placements, "mesh": list(gradient.device_mesh.shape)}


def _placed(plan: Plan, placer: Placer, saved: Any, parameter: Any, path: Path) -> Any:
    """What makes a parameter's gradient, once the plan's new tensors are filled. None if it can't have it."""
    device = accelerator.device_of(parameter)
    if isinstance(saved, Tensor):
        if not is_lazy(parameter) and saved.shape != parameter.shape:
            plan.misshapen(f"a gradient of {show(path)}", saved.shape, parameter.shape)
        placed = placer.shard(saved, parameter) if is_dtensor(parameter) else placer.on_device(saved, device)
        return lambda: placed
    if saved == _ZEROS:
        return lambda: torch.zeros_like(parameter)
    if not is_dtensor(parameter) or list(parameter.device_mesh.shape) != saved["mesh"]:
        note = f"{show(path)} had gradients that were partial sums over another mesh, so they are lost"
        plan.notes += [note] * (note not in plan.notes)
        return None
    library, local = sys.modules["torch.distributed.tensor"], placer.on_device(saved["local"], device)
    placements = [
        library.Replicate() if each is None else library.Shard(each) if type(each) is int else library.Partial(each)
        for each in saved["placements"]
    ]
    return lambda: library.DTensor.from_local(
        local, parameter.device_mesh, placements, shape=parameter.shape, stride=parameter.stride()
    )


def _give(parameter: Any, gradient: Any) -> None:
    live = parameter.grad
    if type(live) is type(gradient) is Tensor and not (live.is_sparse or gradient.is_sparse):
        live.detach().copy_(gradient)  # its address stays
    else:
        parameter.grad = gradient.to(getattr(parameter, "grad_dtype", parameter.dtype) or gradient.dtype)
