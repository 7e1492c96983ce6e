"""The generators that data loading draws from, as plain values that any loader of checkpoints accepts."""

import random
from array import array
from typing import Any

import numpy as np
import torch

States = tuple[Any, Any, torch.Tensor]


def get() -> States:
    """The states of the global generators of Python, NumPy and torch's CPU."""
    return random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()


def put(states: States) -> None:
    python, numpy, of_torch = states
    random.setstate(python)
    if isinstance(key := numpy["state"].get("key"), np.ndarray):  # NumPy reads a list ten times as fast
        numpy = {**numpy, "state": {**numpy["state"], "key": key.tolist()}}
    np.random.set_state(numpy)
    torch.set_rng_state(of_torch)


def seed(number: int) -> None:
    random.seed(number)
    np.random.seed(divmod(number, 2**32))  # high word first: in Python's order, both would give the same numbers
    torch.default_generator.manual_seed(number)


def pack(state: Any) -> Any:
    """A generator's state with bytes in place of its arrays, which are also quick to send between processes."""
    if isinstance(state, torch.Tensor):
        return ["tensor", state.numpy().tobytes()]
    if isinstance(state, np.ndarray):
        return [state.dtype.str, state.tobytes()]
    if isinstance(state, dict):
        return {key: pack(value) for key, value in state.items()}
    if isinstance(state, tuple):
        is_pythons_key = all(type(each) is int for each in state[:2])
        return ["words", array("I", state).tobytes()] if is_pythons_key else tuple(map(pack, state))
    return state


def unpack(packed: Any) -> Any:
    if isinstance(packed, list):
        kind, data = packed
        if kind == "tensor":
            return torch.frombuffer(bytearray(data), dtype=torch.uint8)
        return tuple(array("I", data)) if kind == "words" else np.frombuffer(data, kind).copy()
    if isinstance(packed, dict):
        return {key: unpack(value) for key, value in packed.items()}
    return tuple(map(unpack, packed)) if isinstance(packed, tuple) else packed
