"""DeepSpeed's checkpoints: a folder for each tag, such as global_step500, and a file `latest` that names one."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from ckptkit.errors import DamageError, FormatError, Problem, UnsupportedStateError
from ckptkit.readers.tools import file_names, impostors
from ckptkit.readers.tools.composite import CompositeFolder, usual_model
from ckptkit.readers.tools.file_names import EpochAndStep
from ckptkit.readers.tools.interface import Format, identify
from ckptkit.readers.tools.items import MAX_MISSING_LISTED, Item
from ckptkit.readers.tools.lazy_tree import Tree, children_of
from ckptkit.readers.tools.listing import Folder
from ckptkit.readers.tools.neighbours import Neighbours
from ckptkit.readers.tools.parts import Part
from ckptkit.readers.tools.plain_folder import PlainFolder
from ckptkit.run.formats.bounded_json import is_count
from ckptkit.storage.thread_locks import cached_property

LATEST = "latest"
DEFAULT_TAG = re.compile(r"global_step[0-9]+")

_MODEL = re.compile(r"(?:zero_pp_rank_(?P<data>[0-9]{1,6})_)?mp_rank_(?P<model>[0-9]{2,6})_model_states\.pt")
_OPTIMIZER = re.compile(r"(?:bf16_)?zero_pp_rank_(?P<data>[0-9]{1,6})_?mp_rank_(?P<model>[0-9]{2,6})_?optim_states\.pt")
_LAYER_OR_EXPERT = re.compile(r"(layer|expert|expp_rank)_[0-9]+.*[_-](model|optim)_states\.pt")
_FIRST_MODEL = "mp_rank_00_model_states.pt"


class _Engine(NamedTuple):
    """What a model's file records about the engine that saved it."""

    step: int | None = None
    data_ranks: int = 1
    model_ranks: int = 1
    has_optimizer: bool = False
    has_scheduler: bool = True
    uses_zero: bool = False
    is_node_local: bool = False


class DeepSpeedFolder(CompositeFolder):
    """The folder of one tag of DeepSpeed's, such as global_step500."""

    can_be_part = True

    @classmethod
    def detect(cls, folder: Folder) -> bool:
        if has_own_files(folder):
            return True
        # A save that died early leaves an empty folder. Other tools use the name too, and put files in theirs.
        if not DEFAULT_TAG.fullmatch(folder.name) or folder.file_names or folder.folder_names:
            return False
        return folder.parent.has_file(LATEST) or any(has_own_files(each) for side in folder.neighbours for each in side)

    @property
    def has_scheduler(self) -> bool:
        """Whether the engine has saved the state of the learning rate's scheduler along with its own."""
        return self._engine.has_scheduler

    def position(self) -> EpochAndStep:
        return EpochAndStep(step=self._engine.step)

    def missing_parts(self) -> list[Problem]:
        neighbours = Neighbours.of(self.place, has_own_files)
        problems = self._missing_models() + neighbours.lacking(self.place, _LAYER_OR_EXPERT.fullmatch)
        had_shards = neighbours.earlier is not None and _ranks_in(neighbours.earlier, _OPTIMIZER)
        if self._ranks(_OPTIMIZER) or ((self._engine.uses_zero or had_shards) and not self._engine.has_optimizer):
            problems += self._missing_optimizers()
        return problems

    def examine(self) -> Item:
        item = self.check_parts()
        if not (self._engine.has_optimizer or any("optim_states" in name for name in self.place.file_names)):
            return item.as_weights_only()
        tag = latest_tag(self.place.parent)
        if item.is_sound and tag != self.place.name:
            reminder = f"`{LATEST}` does not name it, so pass its name as the tag"
            return replace(item, note="; ".join(filter(None, (item.note, reminder))))
        return replace(item, is_current=tag == self.place.name)

    def select(self, key: str | None, *, weights: bool) -> tuple[Format, str | None]:
        if not weights or key is not None:
            return super().select(key, weights=weights)
        if reason := self._why_no_weights():
            raise UnsupportedStateError(f"{self.place.path} {reason}")
        if not self.place.has_file(_FIRST_MODEL):
            raise DamageError(*self._missing_models())
        return identify(self.place.file(_FIRST_MODEL)), "module"

    def open(self) -> Tree:
        tree = super().open()
        weights = children_of(tree.root.get("model", tree.root.get(_FIRST_MODEL.removesuffix(".pt")))).get("module")
        return replace(tree, weights=weights, why_no_weights=self._why_no_weights())

    def open_state(self, tree: Tree) -> Any:
        raise UnsupportedStateError(
            f"{self.place.path} is DeepSpeed's, and only its engine can load its optimizer: `export` gives the weights"
        )

    def _why_no_weights(self) -> str | None:
        if any(map(_is_partitioned, self.place.file_names)):
            return "holds weights that ZeRO stage 3 has partitioned: DeepSpeed's zero_to_fp32.py puts them together"
        if self._engine.model_ranks > 1 or any(map(_LAYER_OR_EXPERT.fullmatch, self.place.file_names)):
            return "holds weights that are split by layer, expert or tensor, which only DeepSpeed can put together"
        return None

    def _ranks(self, pattern: re.Pattern[str]) -> set[tuple[int, int]]:
        return _ranks_in(self.place, pattern)

    def _missing_models(self) -> list[Problem]:
        if any(map(_is_partitioned, self.place.file_names)):
            return self._missing(_MODEL, self._grid[0], "zero_pp_rank_{}_mp_rank_{:02d}_model_states.pt")
        return self._missing(_MODEL, 1, "mp_rank_{1:02d}_model_states.pt")

    def _missing_optimizers(self) -> list[Problem]:
        prefix = "bf16_" if any(name.startswith("bf16_") for name in self.place.file_names) else ""
        return self._missing(_OPTIMIZER, self._grid[0], prefix + "zero_pp_rank_{}_mp_rank_{:02d}_optim_states.pt")

    def _missing(self, pattern: re.Pattern[str], data_ranks: int, template: str) -> list[Problem]:
        present = self._ranks(pattern)
        if self._engine.is_node_local and present:  # each machine has only its own ranks' files
            return []
        expected = ((data, model) for model in range(self._grid[1]) for data in range(data_ranks))
        absent = islice((ranks for ranks in expected if ranks not in present), MAX_MISSING_LISTED)
        return [Problem(template.format(*ranks), "this rank's file is missing") for ranks in absent]

    @cached_property
    def _grid(self) -> tuple[int, int]:
        """The numbers of data-parallel and of model-parallel ranks."""
        seen = self._ranks(_MODEL) | self._ranks(_OPTIMIZER) | {(0, 0)}
        data, model = (1 + max(numbers) for numbers in zip(*seen, strict=True))
        return max(data, self._engine.data_ranks), max(model, self._engine.model_ranks)

    @cached_property
    def _engine(self) -> _Engine:
        wanted = ("global_steps", "dp_world_size", "mp_world_size", "optimizer", "lr_scheduler", "ds_config")
        for name in islice(filter(_MODEL.fullmatch, self.place.file_names), 2):
            with suppress(FormatError, DamageError, UnsupportedStateError):
                return _as_engine(identify(self.place.file(name)).read_entries(wanted))
        return _Engine()


class DeepSpeedSaveDirectory(PlainFolder):
    """The folder that holds `latest` and the folders of the tags. It stands for the one that `latest` names."""

    @classmethod
    def detect(cls, folder: Folder) -> bool:
        if not folder.has_file(LATEST):
            return False
        if DEFAULT_TAG.fullmatch(latest_tag(folder) or "") or any(map(DEFAULT_TAG.fullmatch, folder.folder_names)):
            return True
        return any(map(has_own_files, folder.listable(folder.folder_names[:16])))

    @cached_property
    def is_checkpoint(self) -> bool:
        """Whether the folder is one checkpoint.

        Some scripts, and Lightning, make a numbered folder with one tag for each save.
        """
        return len(self.place.folder_names) <= 1 and file_names.is_numbered_checkpoint(self.place.name)

    def missing_parts(self) -> list[Problem]:
        return latest_problems(self.place)

    def examine(self) -> Item:
        item = self.check_parts()
        return item.as_weights_only() if any(each.lacks_state for each in self.items.values()) else item

    def own_faults(self) -> list[Item]:
        return super().own_faults() + list(map(self._fault, latest_problems(self.place)))

    def select(self, key: str | None, *, weights: bool) -> tuple[Format, str | None]:
        if weights and (usual := usual_model(self.place)):
            return usual, key
        if problems := latest_problems(self.place):
            raise DamageError(*problems)
        return identify(self.place.folder(latest_tag(self.place) or "")), key


def has_own_files(folder: Folder) -> bool:
    return any(each.fullmatch(name) for name in folder.entries for each in (_MODEL, _OPTIMIZER, _LAYER_OR_EXPERT))


def engines_in(folder: CompositeFolder) -> list[Part]:
    """The folders of DeepSpeed's tags within another tool's checkpoint."""
    return [part for part in folder.parts if isinstance(part.format, DeepSpeedFolder)]


def latest_tag(directory: Folder) -> str | None:
    with suppress(OSError, FormatError):
        return directory.file(LATEST).opening.decode(errors="replace").strip()
    return None


def latest_problems(directory: Folder) -> list[Problem]:
    """Why DeepSpeed would not find a checkpoint by the directory's `latest`."""
    if not directory.has_file(LATEST):
        return [Problem(LATEST, "the file is missing, so DeepSpeed would not find its checkpoint")]
    file = directory.file(LATEST)
    if (tag := file.opening.decode(errors="replace").strip()) in directory.folder_names:
        return []
    return [Problem(LATEST, impostors.failed_copy(file) or f"it names {tag[:99]!r}, and there is no such folder")]


def _is_partitioned(name: str) -> bool:
    return name.startswith("zero_pp_rank") and _MODEL.fullmatch(name) is not None


def _ranks_in(folder: Folder, pattern: re.Pattern[str]) -> set[tuple[int, int]]:
    """The data-parallel and model-parallel rank of each file whose name fits the pattern."""
    return {(int(each["data"] or 0), int(each["model"])) for each in map(pattern.fullmatch, folder.file_names) if each}


def _as_engine(entries: dict[str, Any]) -> _Engine:
    def count(value: Any, default: Any) -> Any:
        return value if is_count(value) else default

    config = children_of(entries.get("ds_config"))
    zero = children_of(config.get("zero_optimization"))
    return _Engine(
        step=count(entries.get("global_steps"), None),
        # MiCS partitions the optimizer within a group of ranks, and only the first group saves it.
        data_ranks=count(zero.get("mics_shard_size"), 0) or count(entries.get("dp_world_size"), 1),
        model_ranks=count(entries.get("mp_world_size"), 1),
        has_optimizer=entries.get("optimizer") is not None,
        has_scheduler=entries.get("lr_scheduler", True) is not None,
        uses_zero=count(zero.get("stage"), 0) > 0,
        is_node_local=children_of(config.get("checkpoint")).get("use_node_local_storage") is True,
    )
