"""The folders of a Trainer that saves by itself, seen as a run, so that the one pruner decides on them."""

import os
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from ckptkit.integrations.trainer import folders
from ckptkit.readers import seals
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools.trainer_parts import only_for_resume
from ckptkit.readers.tools.trainer_state import best_step, metrics_at
from ckptkit.run import names, pruning
from ckptkit.run.directory import Run
from ckptkit.run.formats import seal
from ckptkit.run.formats.lineage import Lineage
from ckptkit.run.formats.manifest import FileRecord, Manifest
from ckptkit.run.formats.tool_paths import TRAINER
from ckptkit.run.names import Naming, Slot
from ckptkit.run.order import Order
from ckptkit.run.place import Place, warning_on_failure
from ckptkit.run.records import Committed, Record, Status
from ckptkit.run.rules import Rules
from ckptkit.storage import Entry


def prune(scope: Scope, directory: str, rules: Rules, state: Any, anchor: int | None) -> None:
    """Remove what the rules give up. A failure only warns.

    state: Trainer's, which has the metrics and names the best model.
    anchor: the step of a good folder that has just been sealed. Only earlier good ones may go.
    """
    with warning_on_failure(f"prune the old checkpoints in {directory}"):
        place = Place(_SealedRun(scope.storage, directory, scope, state), rules)
        place.read_all()
        place.tidy(is_alone=True)
        newest = place.inventory.records.get(Slot(0, -1 if anchor is None else anchor, Naming.TRAINER))
        place.anchor = newest if isinstance(newest, Committed) else None
        plan = pruning.Plan(place, Order([place.listing]))
        for slot, removal in plan.removals().items():
            record = plan.intact[slot]
            if removal.action == "thin" and not {seal.NAME, names.MANIFEST, names.PINNED_NOTE} & record.entries.keys():
                seals.make_seal(scope, record.path)  # without one, it would look damaged
        pruning.carry_out(plan, scope.meter)


@dataclass(frozen=True)
class _SealedRun(Run):
    scope: Scope
    state: Any = field(compare=False)

    def slots(self) -> list[Slot]:
        # A later step is from before a fallback. Trainer will write over it, and until then it counts for nothing.
        return [slot for slot in super().slots() if slot.step <= self.state.global_step]

    def inspect(self, slot: Slot) -> Record:
        """Trainer's folder as a checkpoint, unless it is known to be damaged. The best model counts as pinned."""
        record = super().inspect(slot)
        is_best = slot.step in (best_step(vars(self.state)), getattr(self.state, "best_global_step", None))
        if is_best:
            record.entries[names.PINNED_NOTE] = Entry(0)
        if record.status is not Status.ABSENT or slot != Slot(0, slot.step, Naming.TRAINER):
            return record
        if not os.path.isdir(record.path) or not folders.check(self.scope, record.path).is_sound:
            return record
        manifest = self._manifest_for(record.path, slot.step, is_sealed=seal.NAME in record.entries)
        return Committed(self.storage, record.path, slot, Status.COMMITTED, record.entries, manifest=manifest)

    def _manifest_for(self, path: str, step: int, *, is_sealed: bool) -> Manifest:
        written = datetime.fromtimestamp(os.path.getmtime(path), timezone.utc)
        sealed = seals.read_seal(self.storage, path) if is_sealed else seal.Seal(written, ())
        below = (os.path.join(parent, name) for parent, _, files in os.walk(path) for name in files)
        paths = [os.path.relpath(each, path).replace(os.sep, "/") for each in below]
        for_resume = only_for_resume(paths)
        return Manifest(
            step=step,
            created=sealed.created,
            metrics=metrics_at(step, self.state.log_history),
            has_nan=sealed.has_nan,
            weights_entry=TRAINER,
            world_size=1,
            versions={},
            files=tuple(
                FileRecord(each, "state" if each in for_resume else "weights", 0, (), entry=TRAINER) for each in paths
            ),
            lineage=Lineage("", 0, "", {"": step}, clock=step + 1),
            checksum=f"{step:016d}",
        )
