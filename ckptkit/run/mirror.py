"""`Mirror`: where a run's second copy goes, and what it keeps."""

import os
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ckptkit.run.rules import Rule, as_rules
from ckptkit.storage import PathLike, StorageOptions
from ckptkit.storage.urls import without_credentials


class _AsTheManager:
    def __repr__(self) -> str:
        return "<the manager's>"

    def __reduce__(self) -> str:
        return "AS_THE_MANAGER"


AS_THE_MANAGER: Any = _AsTheManager()


@dataclass(frozen=True, repr=False)
class Mirror:
    """A second run directory, as a path or a URL, for `CheckpointManager(mirror=...)`. It opens on its own.

    keep: the rules for this place; by default the manager's. None keeps everything.
    storage_options: for fsspec's driver; by default the manager's.
    """

    directory: PathLike
    _: KW_ONLY
    keep: Rule | Iterable[Rule] | None = AS_THE_MANAGER
    storage_options: StorageOptions = field(default=None, hash=False)

    def __post_init__(self) -> None:
        if not isinstance(self.directory, str | os.PathLike):
            raise TypeError(f"a mirror is a path, a URL or a Mirror, not a {type(self.directory).__name__}")
        if self.keep is not AS_THE_MANAGER:
            object.__setattr__(self, "keep", as_rules(self.keep))

    def __repr__(self) -> str:
        return f"Mirror({without_credentials(os.fsdecode(self.directory))!r}, keep={self.keep!r})"
