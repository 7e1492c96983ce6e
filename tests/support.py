"""What many tests share: strict equality, small real states, and ways to damage files."""

import copy
import json
import math
import os
import subprocess
import sys
import textwrap
import threading
import warnings
from argparse import Namespace
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from click.testing import CliRunner
from torch import nn

import ckptkit
from ckptkit.cli import main
from ckptkit.run.formats import manifest

ROOT = Path(__file__).parent.parent

# Before 8.2, click mixes the two streams by default.
_STDERR_APART = {"mix_stderr": False} if hasattr(CliRunner(), "mix_stderr") else {}


def assert_same(actual, expected, where="value"):
    """Equal bit for bit, and of exactly the same types."""
    assert type(actual) is type(expected), f"{where}: {type(actual)} is not {type(expected)}"
    if isinstance(expected, torch.Tensor):
        _assert_same_tensor(actual, expected, where)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        assert actual.tobytes() == expected.tobytes(), where
    elif isinstance(expected, dict):
        assert_same(list(actual), list(expected), f"keys of {where}")
        for key, left, right in zip(expected, actual.values(), expected.values(), strict=True):
            assert_same(left, right, f"{where}[{key!r}]")
        assert getattr(actual, "default_factory", None) is getattr(expected, "default_factory", None), where
        assert getattr(actual, "_metadata", None) == getattr(expected, "_metadata", None), where
    elif isinstance(expected, list | tuple | deque):
        assert len(actual) == len(expected), where
        assert getattr(actual, "maxlen", None) == getattr(expected, "maxlen", None), where
        for index, (left, right) in enumerate(zip(actual, expected, strict=True)):
            assert_same(left, right, f"{where}[{index}]")
    elif isinstance(expected, Namespace | SimpleNamespace):
        assert_same(vars(actual), vars(expected), where)
    elif isinstance(expected, complex) or (isinstance(expected, float) and not math.isfinite(expected)):
        assert repr(actual) == repr(expected), where
    elif isinstance(expected, float):
        assert actual.hex() == expected.hex(), where
    else:
        assert actual == expected, f"{where}: {actual!r} is not {expected!r}"


def _assert_same_tensor(actual, expected, where):
    for attribute in ("dtype", "shape", "layout", "requires_grad"):
        assert getattr(actual, attribute) == getattr(expected, attribute), f"{attribute} of {where}"
    if expected.is_quantized:
        assert torch.equal(actual.dequantize(), expected.dequantize()), where
    else:
        assert _raw(actual) == _raw(expected), where


def _raw(tensor):
    dense = tensor.detach().cpu()
    dense = dense if dense.layout is torch.strided else dense.to_dense()
    flat = dense.resolve_conj().resolve_neg().reshape(-1).clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def make_model(seed=0, width=8):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 2))


def make_state(seed=0, width=8, steps=0):
    model = make_model(seed, width)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "tokens": 0}
    train(state, steps)
    return state


def train(state, steps):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](torch.randn(6, 4)).square().mean().backward()
        state["optimizer"].step()
        state["scheduler"].step()
        if "tokens" in state:
            state["tokens"] += 6


def plain(state):
    """A deep copy as plain data."""
    return copy.deepcopy({k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in state.items()})


def marked(value):
    """A tiny state whose every part says which save it came from."""
    return {"model": {"w": torch.full((4,), float(value))}, "extra": torch.full((4,), float(value)), "mark": value}


def with_nan(value):
    state = marked(value)
    state["model"]["w"][1] = math.nan
    return state


def overwritten(state, new):
    """A `marked` state with the values of another in its own tensors, as training would leave it."""
    state.update(new, model={"w": state["model"]["w"].copy_(new["model"]["w"])})
    return state


def step_dirs(directory):
    return sorted(name for name in os.listdir(directory) if name not in (".lock", ".run.json", ".reserved"))


def steps_of(manager):
    return [checkpoint.step for checkpoint in manager.checkpoints()]


def tree_of(directory):
    """Every name below a directory, with each file's contents."""
    paths = sorted(Path(directory).rglob("*"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() if path.is_file() else None for path in paths}


def flip_bit(path, offset=-1, bit=0):
    with open(path, "r+b") as file:
        file.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1 << bit]))


def damage(checkpoint, file="model.safetensors"):
    flip_bit(Path(checkpoint.path, file))


def tensor_range(path, name):
    data = Path(path).read_bytes()
    length = int.from_bytes(data[:8], "little")
    return [8 + length + offset for offset in json.loads(data[8 : 8 + length])[name]["data_offsets"]]


def rewrite_manifest(directory, change):
    """Edit a manifest and give it a valid checksum."""
    path = Path(directory, "manifest.json")
    body = json.loads(path.read_bytes())["manifest"]
    change(body)
    path.write_bytes(manifest.seal(json.dumps(body).encode()))


def command(*arguments, input=None):
    """Runs `ckptkit` in this process, and gives its exit status, stdout and stderr."""
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        result = CliRunner(**_STDERR_APART).invoke(main, list(map(str, arguments)), input, catch_exceptions=False)
    return result.exit_code, result.stdout, result.stderr


def problems(path):
    return [str(problem) for item in ckptkit.verify(path).items for problem in item.problems]


def wait_for_saves():
    """For callers that have no manager to ask, as under `attach`."""
    for thread in threading.enumerate():
        if thread.name == "ckptkit-save":
            thread.join()


def start_python(code, *arguments, **options):
    line = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(line, cwd=ROOT, text=True, stdout=subprocess.PIPE, stdin=subprocess.PIPE, **options)


def run_python(code, *arguments):
    process = start_python(code, *arguments)
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    return output
