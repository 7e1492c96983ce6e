"""Carrying out retention: which rules hold in a directory, and the one place that removes checkpoints for them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from ckptkit.catalog import commit, retention
from ckptkit.catalog.inventory import Inventory
from ckptkit.catalog.names import Slot
from ckptkit.catalog.notes import RunNotes, read_notes, write_notes
from ckptkit.catalog.order import is_good
from ckptkit.catalog.records import Checkpoint, Committed, DanglingLinkError, Record, is_usable
from ckptkit.catalog.rules import Best, Last, Rule, best_of
from ckptkit.catalog.run import Run
from ckptkit.errors import logger, warn
from ckptkit.formats.lineage import RollBack
from ckptkit.progress import Meter
from ckptkit.storage import Storage

Rules = tuple[Rule, ...] | None
"""None keeps everything. For a writer, no rule at all means that the run's own rules go on."""

DEFAULT_RULE = Last(3)

_NEWEST_TO_RECHECK = 5


def why_it_must_stay(storage: Storage, record: Record) -> str | None:
    """The reason, if no rule may remove or thin this checkpoint."""
    is_link = isinstance(record.error, DanglingLinkError) or storage.stat(record.path).is_link
    return "it is a link to another directory" if is_link else None


def remove(storage: Storage, record: Record, action: Literal["delete", "thin"], reason: str) -> None:
    """Delete a checkpoint or thin it to its weights, and log why."""
    if why_it_must_stay(storage, record):
        return
    if action == "delete":
        commit.delete(storage, record.path)
        logger.info("deleted %s: %s", record.path, reason)
    elif isinstance(record, Committed) and record.can_be_thinned:
        commit.thin(storage, record)
        logger.info("thinned %s: %s", record.path, reason)


class Pruner:
    """A writer's retention. `given` are the rules that it was given explicitly, which the run then remembers."""

    def __init__(self, run: Run, inventory: Inventory, given: Rules) -> None:
        self.given = given
        self._run, self._inventory = run, inventory
        self._recorded: RunNotes | None = None
        self._notes = RunNotes(given)

    @property
    def rules(self) -> Rules:
        keep = self._notes.keep
        return (*keep, DEFAULT_RULE) if self.given == () and keep is not None else keep

    def read_notes(self) -> None:
        """Learn the run's own rules, once the directory is locked and listed."""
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
        notes = replace(self._notes, round=round_number if roll_backs else 0, roll_backs=roll_backs)
        if notes != self._recorded:
            self._run.storage.remove_abandoned(self._run.path)
            write_notes(self._run, notes)
            self._recorded = notes

    def decide(self, anchor: Slot | None, roll_backs: Sequence[RollBack]) -> list[retention.Removal]:
        """`anchor` is the newest good checkpoint that this process has written or fully verified."""
        usable, protected = self._inventory.usable, self._notes.protected
        anchor = anchor if anchor and is_good(usable.get(anchor)) else None
        removals = retention.decide(usable, self.rules, anchor, roll_backs)
        return [each for each in removals if protected is None or each.slot > protected]

    def prune(self, anchor: Slot | None, roll_backs: Sequence[RollBack], meter: Meter) -> None:
        """Remove what the rules give up. A failure only warns: the save that came before it is safe."""
        inventory, removals = self._inventory, self.decide(anchor, roll_backs)
        # What we remember may be stale, and these are the checkpoints that justify a deletion.
        remembered = self._load_bearing(anchor) if removals else {}
        for slot in remembered:
            inventory.look_at(slot)
        if any(inventory.usable.get(slot) != checkpoint for slot, checkpoint in remembered.items()):
            removals = self.decide(anchor, roll_backs)
        for slot, action, reason in removals:
            if is_usable(record := inventory.look_at(slot)):  # a damaged checkpoint is left for a person
                try:
                    remove(self._run.storage, record, action, reason)
                except OSError as error:
                    warn(f"could not {action} the old checkpoint {record.path}: {error}")
                inventory.forget(slot)
            meter.advance()

    def _load_bearing(self, anchor: Slot | None) -> dict[Slot, Checkpoint]:
        usable = {slot: checkpoint for slot, checkpoint in self._inventory.usable.items() if checkpoint}
        winners = [slot for rule in self.rules or () if isinstance(rule, Best) for slot in best_of(usable, rule)]
        slots = (*sorted(usable)[-_NEWEST_TO_RECHECK:], *winners, anchor)
        return {slot: usable[slot] for slot in slots if slot in usable}
