"""Any other folder: a numbered checkpoint of a script's own, a saved model, a pipeline, or a place with several."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice

from ckptkit.errors import DamageError, FormatError, NoCheckpointError, Problem
from ckptkit.readers.tools import file_names, json_files, parts
from ckptkit.readers.tools.composite import CompositeFolder, several_models, usual_model
from ckptkit.readers.tools.file_names import EpochAndStep
from ckptkit.readers.tools.interface import Format
from ckptkit.readers.tools.items import Item
from ckptkit.readers.tools.listing import Folder
from ckptkit.readers.tools.neighbours import Neighbours
from ckptkit.readers.tools.parts import Part
from ckptkit.run import names as own_names
from ckptkit.storage.thread_locks import cached_property

_PIPELINE_INDEX = "model_index.json"
_RESUME_FILE = re.compile(r".*(optim|scheduler).*\.(pt|pth|bin|pkl|ckpt)")
_PEFT_CARD = re.compile(rb"^library_name: peft\b", re.MULTILINE)
_MAX_LISTED = 100


class PlainFolder(CompositeFolder):
    is_searched_when_named = True

    @classmethod
    def detect(cls, folder: Folder) -> bool:
        return True

    @cached_property
    def is_checkpoint(self) -> bool:
        """Whether the folder is one checkpoint: it is numbered, and is no run with numbered checkpoints in it."""
        if self.place.detection_error:
            return True  # so that its check reports the error
        if not file_names.is_numbered_checkpoint(self.place.name):
            return False
        # The folder's own listing usually settles it, and saves searching a whole run twice.
        folders = chain([self.place], self.searched_folders())
        is_run = any(self._starts_a_series(name) for folder in folders for name in folder.entries)
        return not is_run and bool(self.parts)

    @property
    def can_be_part(self) -> bool:  # type: ignore[override]
        """Whether a subfolder belongs to this checkpoint.

        A subfolder that cannot be listed is a part, so that the check of the whole reports the error.
        """
        return self.place.detection_error is not None

    def examine(self) -> Item:
        if self.place.detection_error:
            raise self.place.detection_error
        item = self.check_parts()
        if all(each.lacks_state for each in self.items.values()):
            return item.as_weights_only()
        lacking = Neighbours.of(self.place, lambda folder: True).lacking(self.place, _RESUME_FILE.fullmatch)
        if item.is_sound and lacking:
            return replace(item, lacks_state=True, note=str(lacking[0]))
        return item

    def position(self) -> EpochAndStep:
        recorded = {item.position for item in self.items.values()} - {EpochAndStep()}
        return recorded.pop() if len(recorded) == 1 else EpochAndStep()

    def own_faults(self) -> list[Item]:
        problems = parts.layout_problems(self.place, needs_index=False) + self._missing_components()
        return list(map(self._fault, problems + self._lost_adapters()))

    def select(self, key: str | None, *, weights: bool) -> tuple[Format, str | None]:
        if self.place.detection_error:
            raise self.place.detection_error
        if _PIPELINE_INDEX in self.place.entries or self.is_checkpoint:
            is_one_part = len(self.parts) == 1 and _PIPELINE_INDEX not in self.place.entries
            return (self.parts[0].format, key) if is_one_part else super().select(key, weights=weights)
        if usual := usual_model(self.place):
            return usual, key
        if problems := parts.layout_problems(self.place, needs_index=True):
            raise DamageError(*problems)
        search = parts.parts_below(self.place, lambda found: found.is_checkpoint)
        found = list(islice((each for each in search if isinstance(each, Part)), _MAX_LISTED))
        if run := next((part.name for part in found if own_names.is_own_name(part.format.place.name)), None):
            # Read as plain files, they would escape their checksums.
            raise NoCheckpointError(f"{self.place.path} is not a run, but has one in it: {run.rpartition('/')[0]}")
        if len(found) == 1:
            return found[0].format, key
        if found and all(file_names.model_name(part.format.place.name) for part in found):
            return super().select(key, weights=weights)
        if not found:
            raise NoCheckpointError(f"there is no checkpoint in {self.place.path}")
        raise several_models(self.place, [part.name for part in found])

    def _fault(self, problem: Problem) -> Item:
        """A item of its own for a file in this folder that is missing or broken."""
        is_sharded = file_names.SHARD.fullmatch(problem.file) or file_names.INDEX.fullmatch(problem.file)
        path = self.place.session.storage.join(self.place.path, problem.file)
        return Item(path, "damaged", problems=(problem,), kind="sharded" if is_sharded else "unknown")

    def _starts_a_series(self, name: str) -> bool:
        """Whether something inside is a numbered checkpoint, and not just a part that repeats the folder's number."""
        if not file_names.is_numbered_checkpoint(name) or file_names.is_part_of_one(name):
            return False
        is_another = not set(file_names.counters_in(name)) <= set(file_names.counters_in(self.place.name))
        return is_another or own_names.is_own_name(name)

    def _lost_adapters(self) -> list[Problem]:
        """The named adapters without weights in a folder that peft saved, which is known by its model card."""
        with suppress(OSError, FormatError):
            if self.place.has_file("README.md") and _PEFT_CARD.search(self.place.file("README.md").opening):
                return parts.lost_adapters(self.place.subfolders)
        return []

    def _missing_components(self) -> list[Problem]:
        """The models that a diffusers pipeline lists, and whose folders have a configuration but no weights."""
        if not self.place.has_file(_PIPELINE_INDEX):
            return []
        try:
            listed = json_files.read_object(self.place.file(_PIPELINE_INDEX))
        except (OSError, FormatError):
            return []  # `layout_problems` reports it
        components = self.place.listable([name for name in self.place.folder_names if name in listed])
        return [
            Problem(folder.name, "this model of the pipeline has no weights")
            for folder in components
            if folder.file_names == ["config.json"]
        ]
