"""A checkpoint folder of Hugging Face's Trainer, which resumes without complaint from one that lacks parts."""

import re
from contextlib import suppress
from itertools import islice
from typing import Any

from ckptkit.errors import FormatError, Problem, UnsupportedStateError
from ckptkit.readers.tools import deepspeed, file_names, json_files, trainer_state
from ckptkit.readers.tools.composite import CompositeFolder
from ckptkit.readers.tools.deepspeed import DeepSpeedFolder
from ckptkit.readers.tools.file_names import EpochAndStep
from ckptkit.readers.tools.interface import identify
from ckptkit.readers.tools.items import MAX_MISSING_LISTED, Item, ItemKind
from ckptkit.readers.tools.lazy_tree import Tree, children_of
from ckptkit.readers.tools.listing import Folder
from ckptkit.readers.tools.neighbours import Neighbours
from ckptkit.readers.tools.parts import ADAPTER_CONFIG
from ckptkit.run.formats.bounded_json import LimitError, is_count
from ckptkit.run.rules import Best
from ckptkit.storage.thread_locks import cached_property

FOLDER = re.compile(r"checkpoint-([0-9]{1,18})")
TRAINING_STATE = re.compile(r"(rank\d+-of-\d+-)?(optimizer|scheduler|scaler|rng_state).*")
"""The start of the path of anything that only a resume needs."""

STATE_FILE, ARGUMENTS_FILE, _SCHEDULER = "trainer_state.json", "training_args.bin", "scheduler.pt"
_ADAPTER = "adapter_model.safetensors"
_WANTED_ARGUMENTS = (
    *("save_only_model", "save_on_each_node", "distributed_state", "fp16", "save_strategy", "save_steps"),
    *("metric_for_best_model", "greater_is_better"),
)
_OPTIMIZER = re.compile(r"optimizer(\.pt(_[0-9_]+)?|\.bin|_0(_rank[0-9]+\.bin)?)|rank\d+-of-\d+-optimizer\.pt")
_RANK_OPTIMIZER = re.compile(r"rank[0-9]+-of-([0-9]{1,6})-optimizer\.pt")
_RNG = re.compile(r"rng_state_([0-9]{1,6})\.pth")


class TrainerFolder(CompositeFolder):
    @classmethod
    def detect(cls, folder: Folder) -> bool:
        if _has_own_files(folder):
            return True
        # A save that died early has nothing to be known by, so it goes by the saves around it.
        return bool(FOLDER.fullmatch(folder.name) and Neighbours.of(folder, _has_own_files).folders)

    @property
    def kind(self) -> ItemKind:
        return "trainer"

    def position(self) -> EpochAndStep:
        with suppress(FileNotFoundError, FormatError):
            return EpochAndStep(step=self._state["global_step"])
        return EpochAndStep()

    def examine(self) -> Item:
        item = self.check_parts()
        return item.as_weights_only() if self._is_weights_only else item

    def missing_parts(self) -> list[Problem]:
        problems = self.missing_weights()
        if not self._is_weights_only:
            problems += self._missing_optimizer() + self._missing_generators() + self._missing_scaler()
        return problems

    def missing_weights(self) -> list[Problem]:
        """The missing parts that matter even to a reader who wants only the model."""
        problems = self._state_problems()
        if not self._has_weights():
            problems.append(Problem("model.safetensors", "the weights are missing"))
        return problems + self._missing_adapters()

    @property
    def metrics(self) -> dict[str, float]:
        """What Trainer logged at this very step. Like `best_step`, it needs a state that can be read."""
        history = list(children_of(self._state.get("log_history")).values())
        return trainer_state.metrics_at(self._state["global_step"], history)

    @property
    def best_step(self) -> int | None:
        """The step of Trainer's best model so far. Only its folder's name counts, since a run may have been moved."""
        step = trainer_state.best_step(self._state) or self._state.get("best_global_step")
        return step if is_count(step) else None

    @property
    def best_rule(self) -> Best | None:
        """The rule that `metric_for_best_model` and `greater_is_better` make."""
        return trainer_state.best_rule(self._arguments)

    def is_unfinished_first_save(self) -> bool:
        """Whether Trainer never got to write its state here, and nothing shows that it saved before."""
        if self.place.has_file(STATE_FILE) and self.place.entries[STATE_FILE].size:
            return False
        interval, named = self._arguments.get("save_steps"), FOLDER.fullmatch(self.place.name)
        saves_by_steps = "steps" in children_of(self._arguments.get("save_strategy")).values()
        return not (saves_by_steps and named and isinstance(interval, int | float) and 1 <= interval < int(named[1]))

    def open(self) -> Tree:
        tree = super().open()
        with suppress(FileNotFoundError, FormatError):
            tree.root["trainer_state"] = self._state
        return tree

    @cached_property
    def _is_weights_only(self) -> bool:
        """Whether Trainer saved with save_only_model. Without its arguments, a finished save with no state counts."""
        looks_like_it = self.position().step is not None and not any(map(TRAINING_STATE.fullmatch, self.place.entries))
        return self._arguments.get("save_only_model", looks_like_it) is True

    @cached_property
    def _state(self) -> dict[str, Any]:
        state = json_files.read_object(self.place.file(STATE_FILE))
        if not is_count(state.get("global_step")):
            raise FormatError("it has no whole number under 'global_step'")
        return state

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        with suppress(FileNotFoundError, FormatError, UnsupportedStateError):
            return identify(self.place.file(ARGUMENTS_FILE)).read_entries(_WANTED_ARGUMENTS)
        return {}

    def _state_problems(self) -> list[Problem]:
        try:
            _ = self._state
        except FileNotFoundError:
            return [Problem(STATE_FILE, "the file is missing, so the save never finished")]
        except LimitError as error:
            raise LimitError(f"{STATE_FILE}: {error}") from None
        except FormatError as error:
            return [Problem(STATE_FILE, str(error))]
        return []

    def _has_weights(self) -> bool:
        """Whether the folder has the model's weights.

        A model with a configuration has weights under a usual name. A Trainer of the user's may name them freely.
        """
        if not {"config.json", ADAPTER_CONFIG} & set(self.place.entries):
            return bool(self.models)
        names = [part.name for part in self.parts if "/" not in part.name]
        is_usual = (file_names.model_name(name) or file_names.SHARD.fullmatch(name) or "fsdp" in name for name in names)
        return any(is_usual) or bool(deepspeed.engines_in(self))

    def _missing_adapters(self) -> list[Problem]:
        """The named adapters that lack their configuration, or whose whole folder only the other saves have."""
        problems = [
            Problem(f"{folder.name}/{ADAPTER_CONFIG}", "the file is missing, so this adapter cannot be loaded")
            for folder in self.place.subfolders
            if _ADAPTER in folder.entries and ADAPTER_CONFIG not in folder.entries
        ]
        if earlier := self._neighbours.earlier:  # a first save may lack an adapter that the script added later
            adapters = {each.name for each in earlier.subfolders if {ADAPTER_CONFIG, _ADAPTER} & set(each.entries)}
            problems += self._neighbours.lacking(self.place, adapters.__contains__)
        return problems

    def _missing_optimizer(self) -> list[Problem]:
        names = {part.name for part in self.parts}
        if engines := deepspeed.engines_in(self):
            problems = deepspeed.latest_problems(self.place)
            keeps_it = all(isinstance(each.format, DeepSpeedFolder) and each.format.has_scheduler for each in engines)
            needs_scheduler = not keeps_it or self._neighbours.lacking(self.place, _SCHEDULER.__eq__)
            expected = [_SCHEDULER] if needs_scheduler else []
        elif tag := next(filter(deepspeed.DEFAULT_TAG.fullmatch, self.place.folder_names), None):
            return [Problem(tag, "DeepSpeed's folder has none of its files, so the save never finished")]
        else:
            problems, expected = (
                [],
                [_SCHEDULER] if any(map(_OPTIMIZER.fullmatch, names)) else ["optimizer.pt", _SCHEDULER],
            )
            if not self._arguments.get("save_on_each_node"):
                for count in sorted({match[1] for match in map(_RANK_OPTIMIZER.fullmatch, names) if match})[:1]:
                    expected += (f"rank{rank}-of-{count}-optimizer.pt" for rank in range(int(count)))
        message = "the file is missing, so the optimizer and its schedule would not go on"
        return problems + [Problem(name, message) for name in expected if name not in names][:MAX_MISSING_LISTED]

    def _missing_generators(self) -> list[Problem]:
        names = set(self.place.file_names)
        ranks: Any = children_of(self._arguments.get("distributed_state")).get("num_processes")
        if not is_count(ranks):
            ranks = max((int(match[1]) + 1 for match in map(_RNG.fullmatch, names) if match), default=1)
        # Each machine then has only its own ranks' files.
        if self._arguments.get("save_on_each_node") and any(map(_RNG.fullmatch, names)):
            return []
        is_single = ranks <= 1 and "rng_state_0.pth" not in names
        expected = ["rng_state.pth"] if is_single else (f"rng_state_{rank}.pth" for rank in range(ranks))
        absent = islice((name for name in expected if name not in names), MAX_MISSING_LISTED)
        return [Problem(name, "the file is missing, so its random numbers would not go on") for name in absent]

    def _missing_scaler(self) -> list[Problem]:
        """A problem if the gradient scaler is missing.

        Only the other saves show whether fp16 has one on this hardware.
        """
        return self._neighbours.lacking(self.place, "scaler.pt".__eq__) if self._arguments.get("fp16") is True else []

    @cached_property
    def _neighbours(self) -> Neighbours:
        return Neighbours.of(self.place, _has_own_files)


def _has_own_files(folder: Folder) -> bool:
    """Whether a folder is a checkpoint of Trainer's, unlike its output directory, which has the same state file."""
    names = folder.entries
    is_trainers = STATE_FILE in names or ARGUMENTS_FILE in names
    return is_trainers and bool(FOLDER.fullmatch(folder.name) or any(map(TRAINING_STATE.fullmatch, names)))
