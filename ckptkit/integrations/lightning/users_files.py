"""The files of the user's own ModelCheckpoint, which are no part of the run and have to follow it through a requeue."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from ckptkit.errors import CheckpointError, warn
from ckptkit.integrations.lightning.private import Internals
from ckptkit.integrations.replacing import replaced
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools.interface import identify
from ckptkit.storage import locate

_MARK = "ckptkit_first_start"
"""A key in the files that are written in a run's very first job. Such a run starts again, since that is exact."""


class UsersFiles:
    """Make it before Lightning sets the callbacks up, which gives each one a `dirpath`."""

    def __init__(self, trainer: Any, internals: Internals) -> None:
        self._trainer, self._internals = trainer, internals
        self._without_folder = [each for each in trainer.checkpoint_callbacks if getattr(each, "dirpath", "") is None]

    def of_a_plain_run(self, request: object) -> str | None:
        """For an empty run: the file that Lightning would resume from without `attach`, if a plain run wrote it."""
        with warnings.catch_warnings(), suppress(ValueError):  # it warns or raises if there is none
            warnings.simplefilter("ignore")
            request = request if request in (None, "hpc") else "last"
            path = self._internals["parse_path"](self._trainer.state.fn, request, True, True)
            return None if path is None or _is_marked(os.fspath(path)) else os.fspath(path)
        return None

    def mark(self, dump: Callable[..., dict[str, Any]], *arguments: Any, **options: Any) -> dict[str, Any]:
        return dump(*arguments, **options) | {_MARK: True}

    @contextmanager
    def resuming(self) -> Iterator[None]:
        """Around the load. A folder that Lightning chose stays the same, or the best score would be forgotten."""

        def load(callback: Any, own: Callable[[Any], None], state: Any) -> None:
            if isinstance(folder := state.get("dirpath"), str) and os.path.isdir(folder):
                callback.dirpath = folder
            own(state)

        with ExitStack() as changes:
            for each in self._without_folder:
                changes.enter_context(replaced(each, "load_state_dict", partial(load, each, each.load_state_dict)))
            yield
        for each in self._trainer.checkpoint_callbacks if self._trainer.is_global_zero else ():
            best = getattr(each, "best_model_path", "")
            if best and getattr(each, "monitor", None) and "://" not in best and not os.path.exists(best):
                warn(
                    f"ModelCheckpoint's best file, {best}, is not here, and its files are not mirrored. To keep the "
                    f"best model with the run, give attach the rule Best({each.monitor!r}, {each.mode!r})"
                )


def _is_marked(path: str) -> bool:
    storage, location = locate(path)
    with suppress(CheckpointError, OSError), Scope(storage, quick=True).session() as session:
        return _MARK in identify(session.place(location)).read_entries([_MARK])
    return False
