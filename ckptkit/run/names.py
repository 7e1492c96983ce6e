"""The names that ckptkit gives to directories and files."""

import re
from enum import IntEnum
from typing import NamedTuple

from ckptkit.run.formats.manifest import Role
from ckptkit.storage import Storage
from ckptkit.storage.temporary import is_temporary

MANIFEST = "manifest.json"
WEIGHTS_INDEX = "model.safetensors.index.json"
MARKER = ".incomplete"
THINNED_NOTE = ".thinned"
DAMAGED_NOTE = ".damaged"
PINNED_NOTE = ".pinned"
PART_NOTE = ".part"
EXTRAS_NOTE = ".extras"
FILES_NOTE = ".files"
LOCK = ".lock"
RUN_NOTES = ".run.json"
FOLLOWERS = ".followers"
RESERVED = ".reserved"
METRICS_PREFIX = ".metrics-"
PROBE_PREFIX = ".probe-"
ABANDONED = "_abandoned"

_STEMS = {"weights": "model", "state": "state"}
_DIRECTORY = re.compile(rf"(step|checkpoint|_checkpoint|{ABANDONED}/checkpoint)-([0-9]{{1,19}})(?:-r([0-9]{{1,18}}))?")
_DATA_FILE = re.compile(
    r"(model|model-replicated|model-trainable|model-frozen|state)(-[0-9]{5,}-of-[0-9]{5,}|-(rank|stage)-[0-9]{5,})?\.safetensors"
    r"|state(-[0-9]{5,}-of-[0-9]{5,}|-(rank|stage)-[0-9]{5,})?\.(json|tensors)"
)


class Naming(IntEnum):
    OWN = 0
    PENDING = 1
    """Of a Trainer's checkpoint while it is written or deleted, and where its proper name can't be freed."""
    TRAINER = 2


class Slot(NamedTuple):
    """A checkpoint's place in its run. Slots sort from oldest to newest.

    Trainer's names have no rounds. Such a slot has round 0, and a negative one if it lies in `_abandoned/`.
    """

    round: int
    step: int
    naming: Naming = Naming.OWN

    @property
    def name(self) -> str:
        """The path within the run."""
        if self.naming is Naming.OWN:
            return f"step-{self.step:08d}{_suffix(self.round)}"
        if self.naming is Naming.PENDING:
            return f"_checkpoint-{self.step}{_suffix(self.round)}"
        if self.round < 0:
            return f"{ABANDONED}/checkpoint-{self.step}{_suffix(-1 - self.round)}"
        return f"checkpoint-{self.step}"

    @property
    def alternative(self) -> "Slot":
        """The slot to try if this one is taken."""
        if self.naming is Naming.TRAINER:
            return Slot(0, self.step, Naming.PENDING)
        return self._replace(round=self.round + 1)


def _suffix(number: int) -> str:
    return f"-r{number}" if number else ""


def parse_slot(name: str) -> Slot | None:
    if (match := _DIRECTORY.fullmatch(name)) is None:
        return None
    number, naming = int(match[3] or 0), _NAMINGS.get(match[1], Naming.TRAINER)
    slot = Slot(-1 - number if match[1].startswith(ABANDONED) else number, int(match[2]), naming)
    return slot if slot.name == name else None


_NAMINGS = {"step": Naming.OWN, "_checkpoint": Naming.PENDING}


def is_own_name(name: str) -> bool:
    """Whether only ckptkit calls a checkpoint's folder so."""
    return (slot := parse_slot(name)) is not None and slot.naming is not Naming.TRAINER


def split_slot(storage: Storage, path: str) -> tuple[str, Slot | None]:
    """The run directory in which a checkpoint's folder lies, and its slot there."""
    parent, name = storage.split(path)
    above, shelf = storage.split(parent)
    if shelf == ABANDONED and (slot := parse_slot(f"{shelf}/{name}")) is not None:
        return above, slot
    return parent, parse_slot(name)


def slot_path(storage: Storage, run: str, slot: Slot) -> str:
    shelf, _, name = slot.name.rpartition("/")
    return storage.join(storage.join(run, shelf) if shelf else run, name)


def tensor_file(role: Role, index: int, count: int, *, variant: str | None = None) -> str:
    """Weights that are not a whole model have a `variant` in their name, so that no other tool takes them for one."""
    part = f"-{index + 1:05d}-of-{count:05d}" if count > 1 else ""
    return f"{_STEMS[role]}{f'-{variant}' if variant else ''}{part}.safetensors"


def beside_frameworks(name: str) -> str:
    """The name of a tensor file of ckptkit's among a framework's files, where servers load every *.safetensors."""
    return name.replace(".safetensors", ".tensors")


def rank_file(role: str, rank: int) -> str:
    return f"{_STEMS[role]}-rank-{rank:05d}.safetensors"


def stage_file(role: str, writer: int) -> str:
    """The file for tensors that rank 0 lacks and several ranks have alike, by the one of them that writes it."""
    return f"{_STEMS[role]}-stage-{writer:05d}.safetensors"


def state_tree(rank: int) -> str:
    return f"state-rank-{rank:05d}.json" if rank else "state.json"


def is_content(name: str) -> bool:
    """Whether a save writes a file of this name, apart from the manifest."""
    return name == WEIGHTS_INDEX or _DATA_FILE.fullmatch(name) is not None


def is_removable(name: str) -> bool:
    """Whether deleting a checkpoint takes this file along. Anything else is the user's."""
    notes = THINNED_NOTE, DAMAGED_NOTE, PINNED_NOTE, PART_NOTE, EXTRAS_NOTE, FILES_NOTE
    return is_content(name) or is_temporary(name) or name in notes or name.startswith(METRICS_PREFIX)
