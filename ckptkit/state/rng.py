"""Random number generators: the global ones, and generator objects in the state."""

import json
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash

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
    generator: Any
    if kind == "torch":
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


def branch(generator: Any, salt: str) -> None:
    """Put a generator on a new stream that depends on its state and on `salt`."""
    reseed(generator, seed_from(state_of(generator), salt))


def branch_globals(saved: dict[str, Any], salt: str) -> None:
    """The same for all the global generators, from their saved states."""
    seed = seed_from([saved["python"], saved["numpy"], saved["torch"]], salt)
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))
    torch.manual_seed(seed)  # for accelerators too, deferred until they are first used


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
    return states


def plan_globals(saved: dict[str, Any], note: Callable[[str], None]) -> Callable[[], None]:
    """What sets the global generators. Whatever can't be set is noted now."""
    setters: list[Callable[[], None]] = [
        lambda: random.setstate(saved["python"]),
        lambda: np.random.set_state(saved["numpy"]),
        lambda: torch.set_rng_state(saved["torch"]),
    ]
    for kind in sorted(saved.keys() & {"cuda", "xpu", "mps"}):
        if getattr(torch, kind).device_count():
            setters.append(partial(_set_accelerator, kind, saved[kind]))
        else:
            note(f"the random state of {kind} was not restored: there is no such device here")

    def apply() -> None:
        for setter in setters:
            setter()

    return apply


def _set_accelerator(kind: str, saved: Any) -> None:
    module = getattr(torch, kind)
    if kind == "mps":
        module.set_rng_state(saved)
        return
    # With an explicit index, torch defers this until the device is first used.
    for index, state in enumerate(saved["states"][: module.device_count()]):
        module.set_rng_state(state, index)
    if module.is_initialized():  # the run may have moved to another of the devices
        module.set_rng_state(saved["states"][saved["current"]], module.current_device())
