"""Carrying out retention: which rules hold in a directory, and the one place that removes checkpoints for them."""

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Literal

from ckptkit.catalog import commit, names, pins, retention, shared_copy
from ckptkit.catalog.inventory import Inventory
from ckptkit.catalog.names import Slot
from ckptkit.catalog.notes import RunNotes, read_notes, write_notes
from ckptkit.catalog.order import is_good
from ckptkit.catalog.records import Checkpoint, Committed, DanglingLinkError, Record, inspect, is_usable
from ckptkit.catalog.rules import Best, Last, Rule, best_of
from ckptkit.catalog.run import Run
from ckptkit.errors import logger, warn
from ckptkit.formats.frozen import COPY_NAME
from ckptkit.formats.lineage import RollBack
from ckptkit.progress import Meter
from ckptkit.storage.temporary import is_temporary

Rules = tuple[Rule, ...] | None
"""None keeps everything. For a writer, no rule at all means that the run's own rules go on."""

DEFAULT_RULE = Last(3)

_NEWEST_TO_RECHECK = 5


def why_it_must_stay(record: Record) -> str | None:
    """The reason, if no rule may remove or thin this checkpoint."""
    if names.PINNED_NOTE in record.entries:
        return "it is pinned"
    is_link = isinstance(record.error, DanglingLinkError) or record.storage.stat(record.path).is_link
    return "it is a link to another directory" if is_link else None


def remove(record: Record, action: Literal["delete", "thin"], reason: str) -> None:
    """Delete a checkpoint or thin it to its weights, and log why."""
    if why_it_must_stay(record) or (action == "thin" and not (isinstance(record, Committed) and record.can_be_thinned)):
        return
    with pins.unless_pinned(record) as may_go:
        if not may_go:
            return
        if action == "thin" and isinstance(record, Committed):
            commit.thin(record.storage, record)
        else:
            commit.delete(record.storage, record.path)
    logger.info("%s %s: %s", "thinned" if action == "thin" else "deleted", record.path, reason)


class Pruner:
    """A writer's retention. `given` are the rules that it was given explicitly, which the run then remembers."""

    def __init__(self, run: Run, inventory: Inventory, given: Rules) -> None:
        self.given = given
        self.fallback: Rules = ()
        """For a mirror that was given no rules and has none recorded: those of its directory."""
        self._run, self._inventory = run, inventory
        self._recorded: RunNotes | None = None
        self._notes = RunNotes(given)

    @property
    def rules(self) -> Rules:
        keep = self.explicit_rules
        return (*keep, DEFAULT_RULE) if self.given == () and keep is not None else keep

    @property
    def explicit_rules(self) -> Rules:
        return self.fallback if self._notes.keep == () else self._notes.keep

    def read_notes(self) -> None:
        """Learn the run's own rules, once the directory is locked and listed."""
        for name in self._inventory.listing:
            if is_temporary(name) and name.startswith(f".{names.RUN_NOTES}"):  # from a writer that died
                self._run.storage.remove(self._run.storage.join(self._run.path, name))
        self._recorded = read_notes(self._run)
        if self.given != ():
            self._notes = RunNotes(self.given)
        elif self._recorded is not None:
            self._notes = self._recorded
        else:
            history = sorted(slot for slot, each in self._inventory.usable.items() if each)[: -DEFAULT_RULE.n]
            self._notes = RunNotes(protected=history[-1] if history else None)

    def write_notes(self, round_number: int, roll_backs: tuple[RollBack, ...]) -> None:
        """Record the rules and the roll-backs, if they have changed. Call it just before a commit."""
        notes = replace(
            self._notes, keep=self.explicit_rules, round=round_number if roll_backs else 0, roll_backs=roll_backs
        )
        if notes != self._recorded:
            write_notes(self._run, notes)
            self._recorded = notes

    def decide(self, anchor: Slot | None, roll_backs: Sequence[RollBack]) -> list[retention.Removal]:
        """The checkpoints that the rules give up.

        `anchor` is the newest good checkpoint that this process has written or fully verified.
        """
        usable, protected = self._inventory.usable, self._notes.protected
        anchor = anchor if anchor and is_good(usable.get(anchor)) else None
        removals = retention.decide(usable, self.rules, anchor, roll_backs)
        return [each for each in removals if protected is None or each.slot > protected]

    def prune(
        self, anchor: Slot | None, roll_backs: Sequence[RollBack], meter: Meter, held: Container[Slot] = ()
    ) -> None:
        """Remove what the rules give up, except what is `held`. A failure only warns: the last save is safe."""
        inventory, removals = self._inventory, self.decide(anchor, roll_backs)
        # What we remember may be stale, and these are the checkpoints that justify a deletion.
        remembered = self._load_bearing(anchor) if removals else {}
        for slot in remembered:
            inventory.look_at(slot)
        if any(inventory.usable.get(slot) != checkpoint for slot, checkpoint in remembered.items()):
            removals = self.decide(anchor, roll_backs)
        for slot, action, reason in removals:
            # A damaged checkpoint is left for a person.
            if slot not in held and is_usable(record := inventory.look_at(slot)):
                try:
                    remove(record, action, reason)
                except OSError as error:
                    warn(f"could not {action} the old checkpoint {record.path}: {error}")
                inventory.forget(slot)
            meter.advance()

    def remove_unused_copies(self) -> None:
        """Remove the shared copies of frozen tensors whose last checkpoint has gone. A failure only warns."""
        if not any(map(COPY_NAME.fullmatch, self._inventory.listing)):
            return
        try:
            self._inventory.refresh()
            for path in shared_copy.unused(self._run, self._inventory.listing, self._inventory.records.values()):
                shared_copy.remove(inspect(self._run.storage, path))
        except OSError as error:
            warn(f"could not remove an old copy of frozen tensors in {self._run.path}: {error}")

    def _load_bearing(self, anchor: Slot | None) -> dict[Slot, Checkpoint]:
        usable = {slot: checkpoint for slot, checkpoint in self._inventory.usable.items() if checkpoint}
        winners = [slot for rule in self.rules or () if isinstance(rule, Best) for slot in best_of(usable, rule)]
        slots = (*sorted(usable)[-_NEWEST_TO_RECHECK:], *winners, anchor)
        return {slot: usable[slot] for slot in slots if slot in usable}
