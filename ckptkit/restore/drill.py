"""A manager's restores during a drill: from the scratch directory, or else from the real run, which stays unchanged."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ckptkit.access import RunAccess
from ckptkit.catalog import places
from ckptkit.catalog.choice import Choice, choose
from ckptkit.catalog.records import Checkpoint, Committed, Record, is_usable
from ckptkit.catalog.run import Run
from ckptkit.restore.restorer import Restorer
from ckptkit.restore.wanted import Locate, Wanted, Which

T = TypeVar("T")


@dataclass(frozen=True)
class _InRealRun(Wanted):
    list_both: Callable[[], places.Union] | None = None

    def choose(self, run: Run, read: Callable[[Committed], T], *unused: Any) -> Choice[T] | None:
        run.refuse_checkpoint_directory()
        return choose(run, read, step=self.step, list_both=self.list_both)


class DrillRestorer(Restorer):
    def __init__(self, access: RunAccess, locate: Locate, real: Run, real_mirror: Run | None) -> None:
        super().__init__(access, locate)
        self.longest_restore = 0.0
        self._real, self._mirror_run = real, real_mirror

    def restore(self, *arguments: Any, **options: Any) -> Checkpoint | None:
        started = time.monotonic()
        checkpoint = super().restore(*arguments, **options)
        self.longest_restore = max(self.longest_restore, time.monotonic() - started)
        return checkpoint

    def real_records(self) -> list[Record]:
        return self._both().in_order()

    def _resolve(self, which: Which) -> Wanted:
        wanted = super()._resolve(which)
        if wanted.is_in_mirror and self._mirror_run is not None:
            return replace(wanted, run=self._mirror_run, is_elsewhere=True)
        if wanted.is_elsewhere or wanted.name:
            return wanted
        drilled = [each.checkpoint for each in self._access.writer.run.records().values() if is_usable(each)]
        if any(not each.weights_only if wanted.step is None else each.step == wanted.step for each in drilled):
            return wanted
        list_both = self._both if self._mirror_run else None
        return _InRealRun(self._real, step=wanted.step, is_elsewhere=True, list_both=list_both)

    def _both(self) -> places.Union:
        return places.unite(self._real.records(), self._mirror_run.records() if self._mirror_run else {})
