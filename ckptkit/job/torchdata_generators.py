"""Adds the generators of a StatefulDataLoader's workers to its state, which torchdata leaves out.

torchdata has no hook for that, so the two places that build and carry a worker's state are wrapped. The generators lie
under a key of their own, which torchdata alone passes over.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from ckptkit.state import host_generators

_KEY = "ckptkit_generators"


def with_generators(loop: Callable[..., None]) -> Callable[..., None]:
    """Prepare this process to keep its workers' generators, and give the loop that such a worker must run."""
    if not _is_known(sys.modules[loop.__module__]):
        return loop
    _carry_generators(sys.modules[loop.__module__]._IncrementalWorkerState)
    return partial(_run_worker, loop)


def _is_known(module: Any) -> bool:
    return hasattr(module, "_IncrementalWorkerState") and hasattr(module, "_make_state_dict")


def _run_worker(loop: Callable[..., None], *arguments: Any) -> None:
    module: Any = sys.modules[loop.__module__]
    _carry_generators(module._IncrementalWorkerState)
    make_state = module._make_state_dict
    saved = arguments[-1].get(_KEY) if isinstance(arguments[-1], dict) else None

    def make_state_with_generators(*arguments: Any) -> Any:
        nonlocal saved
        if saved is not None:  # the first call comes once the dataset has its state back
            host_generators.put(host_generators.unpack(saved))
            saved = None
        return {**make_state(*arguments), _KEY: host_generators.pack(host_generators.get())}

    module._make_state_dict = make_state_with_generators
    loop(*arguments)


@cache
def _carry_generators(kind: Any) -> None:
    """Have the class that sends a worker's state as differences pass the generators on."""
    initialize, generate_delta, apply_delta, get_state = (
        getattr(kind, name) for name in ("__init__", "generate_delta", "apply_delta", "get_state")
    )

    def begin(self: Any, state: Any) -> None:
        initialize(self, state)
        self._generators = _generators_in(state or {})

    def send(self: Any, state: Any) -> Any:
        # A stream without state is read again from its start, so it needs the generators as they were then.
        fetcher = state.get("fetcher_state")
        is_read_again = fetcher and state.get("dataset_state") is None and fetcher.get("dataset_iter_state") is None
        return generate_delta(self, state) | ({} if is_read_again else _generators_in(state))

    def receive(self: Any, delta: Any) -> None:
        apply_delta(self, delta)
        self._generators = self._generators | _generators_in(delta)

    kind._generators = {}
    kind.__init__, kind.generate_delta, kind.apply_delta = begin, send, receive
    kind.get_state = lambda self: get_state(self) | self._generators


def _generators_in(state: dict[str, Any]) -> dict[str, Any]:
    return {_KEY: state[_KEY]} if _KEY in state else {}
