"""How each tool saves a state durably into a directory, and restores one from there."""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from benchmarks.harness import sync_all
from benchmarks.states import as_plain, with_empty_moments
from ckptkit import CheckpointManager, load, save

State = dict[str, Any]

TORCH, SAFETENSORS, DCP, MANAGER, DROP_IN = "torch", "safetensors", "DCP", "ckptkit manager", "ckptkit drop-in"

warnings.filterwarnings("ignore", "torch.distributed is disabled")
warnings.filterwarnings("ignore", "DTensor random operators")


def _save_torch(state: State, directory: Path) -> None:
    torch.save(as_plain(state), directory / "state.pt")
    sync_all(directory)


def _save_safetensors(state: State, directory: Path) -> None:
    plain = as_plain(state)
    moments = {f"{i}/{key}": tensor for i, each in plain["optimizer"]["state"].items() for key, tensor in each.items()}
    metadata = {"groups": json.dumps(plain["optimizer"]["param_groups"])}
    safetensors.torch.save_file(plain["model"] | moments, directory / "state.safetensors", metadata)
    sync_all(directory)


def _save_dcp(state: State, directory: Path, threads: int) -> None:
    dcp.save(as_plain(state), storage_writer=dcp.FileSystemWriter(directory, thread_count=threads))
    sync_all(directory)


def _apply(state: State, loaded: State) -> State:
    for name, value in loaded.items():
        state[name].load_state_dict(value)
    return loaded


def _restore_safetensors(state: State, directory: Path) -> State:
    """The moments are cloned: left as they come, they are a mapping of the file that has not been read yet."""
    tensors = safetensors.torch.load_file(directory / "state.safetensors")
    with safetensors.safe_open(directory / "state.safetensors", "pt") as file:
        groups = json.loads(file.metadata()["groups"])
    moments: dict[int, State] = {}
    for name in [name for name in tensors if "/" in name]:
        index, key = name.split("/")
        moments.setdefault(int(index), {})[key] = tensors.pop(name).clone()
    return _apply(state, {"model": tensors, "optimizer": {"state": moments, "param_groups": groups}})


def _restore_dcp(state: State, directory: Path) -> State:
    plain = with_empty_moments(state)
    dcp.load(plain, checkpoint_id=directory)
    return _apply(state, {"optimizer": plain["optimizer"]})


def _save_manager(state: State, directory: Path) -> None:
    with CheckpointManager(directory) as manager:
        manager.save(1, state)


SAVE: dict[str, Callable[[State, Path], object]] = {
    TORCH: _save_torch,
    SAFETENSORS: _save_safetensors,
    DCP: lambda state, directory: _save_dcp(state, directory, 2),
    f"{DCP}, 4 threads": lambda state, directory: _save_dcp(state, directory, 4),
    DROP_IN: lambda state, directory: save(as_plain(state), directory / "state.pt"),
    MANAGER: _save_manager,
}
RESTORE: dict[str, Callable[[State, Path], object]] = {
    TORCH: lambda state, directory: _apply(state, torch.load(directory / "state.pt")),
    SAFETENSORS: _restore_safetensors,
    DCP: _restore_dcp,
    MANAGER: lambda state, directory: CheckpointManager(directory).restore(state),
}
LOAD: dict[str, Callable[[Path], object]] = {
    TORCH: lambda directory: torch.load(directory / "state.pt"),
    DROP_IN: lambda directory: load(directory / "state.pt"),
}
