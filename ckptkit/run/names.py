"""The names that ckptkit gives to directories and files."""

import re
from typing import NamedTuple

from ckptkit.run.formats.manifest import Role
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
PROBE_PREFIX = ".probe-"

_STEMS = {"weights": "model", "state": "state"}
_DIRECTORY = re.compile(r"step-([0-9]{8,19})(?:-r([0-9]{1,18}))?")
_DATA_FILE = re.compile(
    r"(model|model-replicated|model-trainable|model-frozen|state)(-[0-9]{5,}-of-[0-9]{5,}|-rank-[0-9]{5,})?\.safetensors"
    r"|state(-rank-[0-9]{5,})?\.json"
)


class Slot(NamedTuple):
    """A checkpoint's place in its run. Slots sort from oldest to newest."""

    round: int
    step: int

    @property
    def name(self) -> str:
        return f"step-{self.step:08d}" + (f"-r{self.round}" if self.round else "")


def parse_slot(name: str) -> Slot | None:
    match = _DIRECTORY.fullmatch(name)
    slot = Slot(int(match[2] or 0), int(match[1])) if match else None
    return slot if slot and slot.name == name else None


def tensor_file(role: Role, index: int, count: int, *, variant: str | None = None) -> str:
    """Weights that are not a whole model have a `variant` in their name, so that no other tool takes them for one."""
    part = f"-{index + 1:05d}-of-{count:05d}" if count > 1 else ""
    return f"{_STEMS[role]}{f'-{variant}' if variant else ''}{part}.safetensors"


def rank_file(role: str, rank: int) -> str:
    return f"{_STEMS[role]}-rank-{rank:05d}.safetensors"


def state_tree(rank: int) -> str:
    return f"state-rank-{rank:05d}.json" if rank else "state.json"


def is_content(name: str) -> bool:
    """Whether a save writes a file of this name, apart from the manifest."""
    return name == WEIGHTS_INDEX or _DATA_FILE.fullmatch(name) is not None


def is_removable(name: str) -> bool:
    """Whether deleting a checkpoint takes this file along. Anything else is the user's."""
    notes = THINNED_NOTE, DAMAGED_NOTE, PINNED_NOTE, PART_NOTE, EXTRAS_NOTE, FILES_NOTE
    return is_content(name) or is_temporary(name) or name in notes
