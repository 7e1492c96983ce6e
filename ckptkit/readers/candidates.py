"""The checkpoints of a run, ckptkit's or Trainer's, in the order in which `export` tries them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

from ckptkit.errors import DamageError, NoCheckpointError, abbreviate
from ckptkit.readers import nan_search
from ckptkit.readers.own_format import OwnFolder, is_in_weights
from ckptkit.readers.scope import Scope
from ckptkit.readers.tool_entries import checked_folder
from ckptkit.readers.tools.listing import File, Folder
from ckptkit.readers.tools.trainer_folder import FOLDER, TrainerFolder
from ckptkit.run.formats.tool_paths import TRAINER
from ckptkit.run.order import Order
from ckptkit.run.records import Committed, Record, is_usable
from ckptkit.run.rules import Best

_HAS_NAN = "has NaN"


class Candidate(NamedTuple):
    """A checkpoint to try. `fault` says why it must be passed over, as in "has NaN", or gives None."""

    path: str
    step: int
    fault: Callable[[], str | None]


def of_own_run(order: Order, ranked: Sequence[Record], key: str | None) -> Iterator[Candidate]:
    """Those of the `ranked` checkpoints that hold the wanted weights, and lie on the line that a resume takes."""
    newest = next(filter(is_usable, order), None)
    on_other_lines = {each.id for each in order.losers(newest)} if newest else set()
    for record in ranked:
        if record.error is not None:
            raise record.error
        if isinstance(record, Committed):
            is_left_behind = record.id in order.abandoned or record.id in on_other_lines
            if is_left_behind or (is_usable(record) and not _may_hold(record, key)):
                continue
        assert record.slot is not None
        yield Candidate(record.path, record.slot.step, partial(_fault_of, record))


def _may_hold(record: Committed, key: str | None) -> bool:
    if is_in_weights(record, key):
        return record.has_weights or bool(record.tool_entries)
    return not record.checkpoint.weights_only


def _fault_of(record: Record) -> str | None:
    if not is_usable(record):
        return "is damaged" + (f" ({DamageError(*record.problems)})" if record.problems else "")
    return _HAS_NAN if record.checkpoint.has_nan else None


def trainers_rule(order: Order) -> Best | None:
    """The rule by which the Trainer of an attached run chooses its best model. None for any other run."""
    for record in order.committed:
        if TRAINER not in record.tool_entries:
            break
        with suppress(DamageError), ExitStack() as opened, checked_folder(record, TRAINER, opened) as folder:
            return TrainerFolder(folder).best_rule
    return None


class TrainerRun:
    """The output directory of a Trainer. `saves` has its checkpoint folders by step, the newest first."""

    def __init__(self, path: str, saves: dict[int, TrainerFolder]) -> None:
        self.path, self.saves = path, saves

    @classmethod
    def at(cls, place: File | Folder) -> "TrainerRun | None":
        if not isinstance(place, Folder) or OwnFolder.detect(place):
            return None
        numbered = place.listable(list(filter(FOLDER.fullmatch, place.folder_names)))
        saves = {int(each.name.rpartition("-")[2]): each for each in numbered if TrainerFolder.detect(each)}
        newest_first = {step: TrainerFolder(saves[step]) for step in sorted(saves, reverse=True)}
        return cls(place.path, newest_first) if saves else None

    def candidate(self, step: int) -> Candidate:
        if step not in self.saves:
            raise NoCheckpointError(
                f"{self.path} has no checkpoint of step {step} (it has: {abbreviate(list(self.saves))})"
            )
        save = self.saves[step]

        def fault() -> str | None:
            if problems := save.missing_weights():
                return f"is damaged ({DamageError(*problems)})"
            session = save.place.session
            return (
                _HAS_NAN if nan_search.has_nan(Scope(session.storage, meter=session.meter), save.place.path) else None
            )

        return Candidate(save.place.path, step, fault)

    @property
    def finished(self) -> dict[int, TrainerFolder]:
        """The saves whose state can be read, which Trainer writes last."""
        return {step: each for step, each in self.saves.items() if each.position().step is not None}
