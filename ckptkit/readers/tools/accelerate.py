"""The folder that Accelerate's save_state writes. Its load_state goes on in silence without a rank's generators."""

import re
from itertools import islice

from ckptkit.errors import Problem
from ckptkit.readers.tools import deepspeed, file_names
from ckptkit.readers.tools.composite import CompositeFolder
from ckptkit.readers.tools.file_names import EpochAndStep
from ckptkit.readers.tools.items import MAX_MISSING_LISTED, Item
from ckptkit.readers.tools.listing import Folder
from ckptkit.readers.tools.neighbours import Neighbours

_RNG = re.compile(r"random_states_([0-9]{1,6})\.pkl")
_OPTIMIZER = re.compile(r"optimizer(_[0-9]+)?(_rank[0-9]+)?\.bin|optimizer_[0-9]+")
_MODEL_FILES = frozenset(("model.safetensors", "pytorch_model.bin"))
_NUMBERED = re.compile(r"(model|pytorch_model|optimizer|scheduler|custom_checkpoint)_([0-9]{1,3})(\.\w+)")
_OWN_NAME = re.compile(
    r"(model|pytorch_model|pytorch_model_fsdp|optimizer|scheduler|sampler|dl_state_dict)"
    r"(_[0-9]+)?(_rank[0-9]+)?(\.bin|\.safetensors)?|scaler\.pt|(random_states|custom_checkpoint)_[0-9]+\.pkl"
)


class AccelerateFolder(CompositeFolder):
    @classmethod
    def detect(cls, folder: Folder) -> bool:
        inner = (name for name in folder.folder_names if not deepspeed.DEFAULT_TAG.fullmatch(name))
        if _has_own_files(folder):  # a run's last save may lie in the directory that holds its numbered ones
            return not any(map(file_names.is_numbered_checkpoint, inner))
        # A save that died early has little to be known by, so it goes by the saves around it.
        neighbours, has_optimizer = Neighbours.of(folder, _has_own_files), "optimizer.bin" in folder.entries
        if neighbours.folders:
            return has_optimizer or (neighbours.later is None and "config.json" not in folder.entries)
        # Scripts of other kinds have an optimizer.bin too, beside a model of their own or one with a configuration.
        is_alike = has_optimizer and "config.json" not in folder.entries and not _MODEL_FILES.isdisjoint(folder.entries)
        return is_alike and not any("optimizer.bin" in each.entries for side in folder.neighbours for each in side)

    def position(self) -> EpochAndStep:
        """The step of a DeepSpeed engine in the folder. Accelerate's own counts batches within an accumulation."""
        return next((self.items[engine.name].position for engine in deepspeed.engines_in(self)), EpochAndStep())

    def examine(self) -> Item:
        engine_lacks_state = any(self.items[engine.name].lacks_state for engine in deepspeed.engines_in(self))
        item = self.check_parts()
        return item.as_weights_only() if engine_lacks_state or not self._has_optimizer() else item

    def missing_parts(self) -> list[Problem]:
        folder, neighbours = self.place, Neighbours.of(self.place, _has_own_files)
        problems = self._missing_generators() + _gaps(folder.file_names) + self._emptied_models(neighbours)
        problems += self._missing_configurations(neighbours)
        if not self.models:
            problems.append(Problem("model.safetensors", "the weights are missing"))
        # A script need not prepare an optimizer, but only the rest of its series can show that it did not.
        never_has_one = neighbours.folders and not any(map(_has_optimizer_or_scheduler, (folder, *neighbours.folders)))
        if not self._has_optimizer() and not never_has_one:
            problems.append(Problem("optimizer.bin", "the file is missing, so load_state would fail"))
        known = {problem.file for problem in problems}
        lacking = neighbours.lacking(folder, lambda name: self._is_needed(name, neighbours))
        return problems + [problem for problem in lacking if problem.file not in known]

    def _has_optimizer(self) -> bool:
        return any(_OPTIMIZER.fullmatch(part.name) for part in self.parts) or bool(deepspeed.engines_in(self))

    def _missing_generators(self) -> list[Problem]:
        ranks = {int(match[1]) for match in map(_RNG.fullmatch, self.place.file_names) if match}
        # With save_on_each_node, the folder of a later machine starts at a later rank.
        first = min(ranks) if len(ranks) > 1 and min(ranks) % len(ranks) == 0 else 0
        absent = (rank for rank in range(first, max(ranks, default=0) + 1) if rank not in ranks)
        message = "the file is missing, so that rank's random numbers would not go on"
        return [Problem(f"random_states_{rank}.pkl", message) for rank in islice(absent, MAX_MISSING_LISTED)]

    def _is_needed(self, name: str, neighbours: Neighbours) -> bool:
        """Whether load_state would want a file or folder that the neighbours have."""
        if _RNG.fullmatch(name):
            return neighbours.earlier is not None  # a run may grow to more ranks after its first save
        if name in _MODEL_FILES:
            return _MODEL_FILES.isdisjoint(self.place.file_names)
        return bool(_OWN_NAME.fullmatch(name)) or _is_saved_model(neighbours.folders[0], name)

    def _emptied_models(self, neighbours: Neighbours) -> list[Problem]:
        """The subfolders that have a model's weights in the neighbours, and are here without them."""
        folders = [name for name in self.place.folder_names if not _is_saved_model(self.place, name)]
        return [
            Problem(name, "the weights in this folder are missing")
            for name in folders
            if neighbours.folders and all(_is_saved_model(each, name) for each in neighbours.folders)
        ]

    def _missing_configurations(self, neighbours: Neighbours) -> list[Problem]:
        """The missing config.json of each model's subfolder, which diffusers' load hooks read with from_pretrained."""

        def has_configuration(folder: Folder, name: str) -> bool:
            return _is_saved_model(folder, name) and folder.folder(name).has_file("config.json")

        return [
            Problem(f"{name}/config.json", f"it is missing, and {neighbours.folders[0].name} has it")
            for name in self.place.folder_names
            if neighbours.folders and _is_saved_model(self.place, name) and not has_configuration(self.place, name)
            if all(has_configuration(each, name) for each in neighbours.folders)
        ]


def _has_own_files(folder: Folder) -> bool:
    return any(map(_RNG.fullmatch, folder.entries))


def _has_optimizer_or_scheduler(folder: Folder) -> bool:
    return any(_OPTIMIZER.fullmatch(name) or name == "scheduler.bin" for name in folder.entries)


def _is_saved_model(folder: Folder, name: str) -> bool:
    """Whether `name` is a subfolder with weights, as the save hooks of diffusers' scripts write them."""
    subfolders = folder.listable([name]) if name in folder.folder_names else []
    return any(file_names.model_name(file) for each in subfolders for file in each.file_names)


def _gaps(names: list[str]) -> list[Problem]:
    """A problem for each gap in the numbers of Accelerate's models, optimizers, schedulers and custom objects."""
    problems = []
    for stem, number, ending in (match.groups() for match in map(_NUMBERED.fullmatch, names) if match):
        previous = int(number) - 1
        name = f"{stem}{ending}" if previous == 0 and stem != "custom_checkpoint" else f"{stem}_{previous}{ending}"
        if previous >= 0 and name not in names:
            problems.append(Problem(name, "the file is missing, so load_state would fail"))
    return problems
