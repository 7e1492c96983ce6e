"""Work that must finish when a script just ends: first its background saves, and then their copies to a mirror."""

import atexit
import concurrent.futures.thread  # noqa: F401  (its exit hook must be older than ours)
import os
import sys
import threading
from collections.abc import Callable

Hook = Callable[[], None]

is_exiting = False

_first: list[Hook] = []
_last: dict[Hook, None] = {}


def finish_first(hook: Hook) -> None:
    _first.append(hook)


def finish_last(hook: Hook) -> None:
    """Have a function called when the process exits, after the saves in flight. A forked child does not."""
    _last[hook] = None


def forget(hook: Hook) -> None:
    _last.pop(hook, None)


def _run_all() -> None:
    global is_exiting
    is_exiting = True
    for hook in _first:
        hook()
    for hook in list(_last):
        hook()


# Earlier than atexit, and also run in a child of multiprocessing. After it, thread pools refuse the work
# that a store's driver gives them.
try:
    threading._register_atexit(_run_all)  # type: ignore[attr-defined]
except AttributeError:
    atexit.register(_run_all)
except RuntimeError:
    is_exiting = True
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_last.clear)
