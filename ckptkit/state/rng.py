"""Random number generators: the global ones, and generator objects in the state."""

import json
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash

from ckptkit.state import torch_private

GENERATOR_KINDS: dict[type, str] = {
    torch.Generator: "torch",
    random.Random: "python",
    np.random.RandomState: "RandomState",
    np.random.Generator: "numpy",
}

_BIT_GENERATORS = {
    kind.__name__: kind
    for kind in (np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64)
}


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return {"device": str(generator.device), "state": generator.get_state()}
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def algorithm_of(generator: Any) -> str:
    """Generators of one algorithm can take each other's state."""
    kind = GENERATOR_KINDS[type(generator)]
    if isinstance(generator, torch.Generator):
        return f"{kind} {generator.device.type}"
    return kind if isinstance(generator, random.Random) else f"{kind} {state_of(generator)['bit_generator']}"


def can_rebuild(generator: Any) -> bool:
    is_numpy = isinstance(generator, np.random.RandomState | np.random.Generator)
    return not is_numpy or state_of(generator)["bit_generator"] in _BIT_GENERATORS


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state["state"].cpu())
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def rebuild(kind: str, state: Any) -> Any:
    """The generator with this state. None if it belongs to a kind of device that this machine lacks."""
    generator: Any
    if kind == "torch":
        device = torch.device(state["device"])
        if device.type != "cpu" and (device.index or 0) >= torch.get_device_module(device).device_count():
            if not torch.get_device_module(device).device_count():
                return None
            state = {**state, "device": device.type}
        generator = torch.Generator(state["device"])
    elif kind == "python":
        generator = random.Random(0)
    else:
        wrapper: Any = {"RandomState": np.random.RandomState, "numpy": np.random.Generator}[kind]
        generator = wrapper(_BIT_GENERATORS[state["bit_generator"]](0))
    set_state(generator, state)
    return generator


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        set_state(generator, _BIT_GENERATORS[state_of(generator)["bit_generator"]](seed).state)


@contextmanager
def seeded(seed: int, others: Sequence[Any] = ()) -> Iterator[None]:
    """Seed the host's global generators and `others` for this block, and put them back after it."""
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    generators = [(each, state_of(each)) for each in (torch.default_generator, *others)]
    try:
        random.seed(seed)
        np.random.seed(divmod(seed, 2**32))  # high word first: in Python's order, both would give the same numbers
        for index, (generator, _) in enumerate(generators):
            reseed(generator, (seed + index) % 2**64)
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in generators:
            set_state(generator, state)


@contextmanager
def left_alone() -> Iterator[None]:
    """Put the global generators back after this block, so that it draws none of the run's numbers."""
    put_back = plan_globals(capture_globals(), lambda note: None)
    try:
        yield
    finally:
        put_back()


def branch(generator: Any, salt: str) -> None:
    """Put a generator on a new stream that depends on its state and on `salt`."""
    reseed(generator, seed_from(state_of(generator), salt))


def seed_from(state: Any, salt: str) -> int:
    text = json.dumps([salt, state], default=lambda array: array.tolist())
    return xxhash.xxh3_64_intdigest(text.encode())


def accelerator_in_use(kind: str) -> Any:
    """`torch.cuda` or its like, if this process has already initialised it; else None."""
    module = getattr(torch, kind) if kind in ("cuda", "xpu", "mps") else None
    if module is None:
        return None
    in_use = module.is_available() if kind == "mps" else module.is_initialized()
    return module if in_use else None


def capture_globals() -> dict[str, Any]:
    states = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False), "torch": torch.get_rng_state()}
    for kind in ("cuda", "xpu"):
        if module := accelerator_in_use(kind):
            states[kind] = {"current": module.current_device(), "states": module.get_rng_state_all()}
    if module := accelerator_in_use("mps"):
        states["mps"] = module.get_rng_state()
    if (of_dtensors := torch_private.dtensor_random_states()) is not None:
        states["dtensor"] = {name: state.clone() for name, state in of_dtensors.items()}
    return states


def accelerator_seed(states: dict[str, Any]) -> str | None:
    """A digest of the current device's generator, from `capture_globals`. None if no accelerator is in use."""
    for kind in sorted(states.keys() & {"cuda", "xpu"}):
        return str(seed_from(states[kind]["states"][states[kind]["current"]], kind))
    return None


def plan_globals(saved: dict[str, Any], note: Callable[[str], None]) -> Callable[[], None]:
    """What sets the global generators. Whatever can't be set is noted now."""
    kinds = _accelerators_here(saved, note)

    def apply() -> None:
        random.setstate(saved["python"])
        np.random.set_state(saved["numpy"])
        torch.set_rng_state(saved["torch"])
        for kind in kinds:
            _set_accelerator(kind, saved[kind], everywhere=False)

    return apply


def set_dtensor_generator(saved: dict[str, Any], mesh: Any) -> None:
    """Restore the generator of random operations on DTensors. Set the global generators afterwards.

    Up to torch 2.8 it has a state of its own. In every version, a process's first such operation would start it from
    rank 0's generator, so it is started here.
    """
    if torch_private.dtensor_random_states() is None and mesh is not None:
        torch_private.start_dtensor_random(mesh)
    if states := torch_private.dtensor_random_states():
        states.update(saved)


def plan_resized_globals(
    saved: dict[str, Any], note: Callable[[str], None], salt: str | None, *, in_common: bool
) -> Callable[[], None]:
    """Plan the global generators' restore.

    `plan_globals` on another number of ranks. With a salt, this rank gets new streams that depend on it.
    in_common: whether the accelerator's generator stays the same on all ranks even so.
    """
    if salt is None:
        return plan_globals(saved, note)
    kinds = _accelerators_here(saved, note) if in_common else []

    def apply() -> None:
        seed = seed_from([saved["python"], saved["numpy"], saved["torch"]], salt)
        random.seed(seed)
        np.random.seed(divmod(seed, 2**32))
        torch.manual_seed(seed)  # for accelerators too, deferred until they are first used
        for kind in kinds:
            _set_accelerator(kind, saved[kind], everywhere=True)

    return apply


def _accelerators_here(saved: dict[str, Any], note: Callable[[str], None]) -> list[str]:
    kinds = sorted(saved.keys() & {"cuda", "xpu", "mps"})
    for kind in [kind for kind in kinds if not getattr(torch, kind).device_count()]:
        note(f"the random state of {kind} was not restored: there is no such device here")
        kinds.remove(kind)
    return kinds


def _set_accelerator(kind: str, saved: Any, *, everywhere: bool) -> None:
    """Set the accelerator's generator. With `everywhere`, every device gets the state of the one that was current."""
    module = getattr(torch, kind)
    if kind == "mps":
        module.set_rng_state(saved)
        return
    current = saved["states"][saved["current"]]

    def set_states() -> None:
        for index, generator in enumerate(module.default_generators):
            if everywhere or index < len(saved["states"]):
                generator.set_state(current if everywhere else saved["states"][index])

    # It takes the place of a seed that waits for the device's first use, which torch would otherwise apply last.
    torch_private.defer_as_seed(module, set_states)
    if module.is_initialized():  # the run may have moved to another of the devices
        module.set_rng_state(current, module.current_device())
