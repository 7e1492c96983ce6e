"""What all folders share that are made of other checkpoint files: checking them, and choosing the model among them."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ckptkit.errors import DamageError, FormatError, NoCheckpointError, Problem, abbreviate
from ckptkit.readers.tools import file_names, parts
from ckptkit.readers.tools.file_names import EpochAndStep
from ckptkit.readers.tools.interface import FolderFormat, Format, identify
from ckptkit.readers.tools.items import Item, ItemKind, combined
from ckptkit.readers.tools.lazy_tree import Tree
from ckptkit.readers.tools.listing import File, Folder
from ckptkit.readers.tools.parts import Part
from ckptkit.readers.tools.saved_weights import USUAL_KEYS
from ckptkit.run.formats.bounded_json import LimitError
from ckptkit.storage.thread_locks import cached_property

TRAINING_STATE = re.compile(
    r"(.*/)?(rank\d+-of-\d+-)?(optim|optimizer|scheduler|lr_scheduler|scaler|sampler|rng|random_states"
    r"|dl_state_dict|custom_checkpoint|training_args)(?![a-z])[^/]*"
)
"""The path of a file or folder that only a resume needs."""

_PREFERRED_FILES = tuple(
    name + index for name in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")
)
_IMPORTED = re.compile(r"(optimizer|scheduler|lr_scheduler|scaler|custom_checkpoint)(_[0-9]+)?")
_ENDING = re.compile(r"\.(pt|pth|bin|pkl|ckpt|safetensors)$")


class CompositeFolder(FolderFormat):
    """A folder whose tree has an entry for each of its parts. The model's entry is called "model"."""

    @property
    def kind(self) -> ItemKind:
        return "folder"

    def position(self) -> EpochAndStep:
        """How far training had got, where the folder's own files record it."""
        return EpochAndStep()

    def missing_parts(self) -> list[Problem]:
        """The files that the folder's own tool would need for a resume, and that are not there."""
        return []

    def check_parts(self) -> Item:
        """One item for all the parts, those that are missing included."""
        problems = self.missing_parts() + self._layout_problems + parts.lost_adapters(self.place.subfolders)
        return combined(self.place.path, self.kind, self.items.values(), problems).at(self.position())

    def check_for_reading(self) -> None:
        if self._layout_problems:
            raise DamageError(*self._layout_problems)
        for part in self._entries.values():
            with _naming(part):
                part.format.check_for_reading()

    def open(self) -> Tree:
        root = {}
        for name, part in self._entries.items():
            with _naming(part):
                root[name] = part.format.open().root
        return Tree(root, self.position())

    def open_state(self, tree: Tree) -> Any:
        """The models, the optimizers and the schedulers. Other parts, such as generators, serve only their own tool."""
        if problems := self.missing_parts():
            raise DamageError(*problems)
        state: dict[str, Any] = {}
        models = {part.name for part in self.models}
        for name, part in self._entries.items():
            if part.name not in models and not _IMPORTED.fullmatch(name):
                continue
            with _naming(part):
                value = part.format.open_state(part.format.open())
            entries = value if isinstance(value, dict) else {}
            # FSDP wraps each part in a dict of one entry, and a script may keep most of its state with its model.
            has_model = part is self._model and any(isinstance(entries.get(key), dict) for key in USUAL_KEYS)
            is_wrapped = list(entries) == ["optimizer"] and name in ("optimizer", "optimizer_0")
            state |= entries if has_model or is_wrapped else {name: value}
        return state

    def select(self, key: str | None, *, weights: bool) -> tuple[Format, str | None]:
        if not weights:
            return self, key
        if key is None and (usual := usual_model(self.place)):
            return usual, None
        if key is not None:
            by_name = {part.name: part for part in self.parts} | self._entries
            if key in by_name:
                return by_name[key].format, None
            if (first := key.partition(".")[0]) in by_name:
                return by_name[first].format, key[len(first) + 1 :]
        if self._model:
            return self._model.format, key
        if self._layout_problems:
            raise DamageError(*self._layout_problems)
        if key is not None:
            raise NoCheckpointError(
                f"{self.place.path} has no entry {key!r} (it has: {abbreviate(list(self._entries), 20)})"
            )
        raise several_models(self.place, [part.name for part in self.models])

    def files(self) -> list[File]:
        return [file for part in self._entries.values() for file in part.format.files()]

    def searched_folders(self) -> Iterator[Folder]:
        """This folder and those below it that are not themselves parts."""
        yield from (found[1] for found in self._search if not isinstance(found, Part))

    @cached_property
    def parts(self) -> list[Part]:
        return [found for found in self._search if isinstance(found, Part)]

    @cached_property
    def items(self) -> dict[str, Item]:
        """The item for each part, by its name."""
        # A new instance for each check, so that the pickles of a thousand ranks are not all held at once.
        return {name: Part(name, identify(found.place)).check() for name, found in self.parts}

    @cached_property
    def models(self) -> list[Part]:
        """The parts that may be a model's weights: those with a usual name, or else all but the training state."""
        candidates = [part for part in self._distinct_parts if not TRAINING_STATE.fullmatch(part.name)]
        usual = [part for part in candidates if _has_usual_name(part) or isinstance(part.format.place, Folder)]
        return usual or [part for part in candidates if not file_names.SHARD.fullmatch(part.format.place.name)]

    @cached_property
    def _search(self) -> list[Part | tuple[str, Folder]]:
        return list(parts.parts_below(self.place, lambda found: found.can_be_part))

    @cached_property
    def _layout_problems(self) -> list[Problem]:
        searched = (found for found in self._search if not isinstance(found, Part))
        return [
            problem
            for prefix, folder in searched
            for problem in parts.with_prefix(prefix, parts.layout_problems(folder, needs_index=True))
        ]

    @cached_property
    def _distinct_parts(self) -> list[Part]:
        """The parts, without a model's second copy in another file format."""
        by_model: dict[Any, Part] = {}
        for part in sorted(self.parts, key=lambda part: _preference(part.format.place.name)):
            directory, _, name = part.name.rpartition("/")
            by_model.setdefault((directory, _same_model(name)), part)
        kept = {part.name for part in by_model.values()}
        return [part for part in self.parts if part.name in kept]

    @cached_property
    def _model(self) -> Part | None:
        """The part that stands for the folder's weights. None if there is none, or there are several to choose from."""
        if usual := usual_model(self.place):
            return next((part for part in self.parts if part.name == usual.place.name), None)
        return self.models[0] if len(self.models) == 1 else None

    @cached_property
    def _entries(self) -> dict[str, Part]:
        entries: dict[str, Part] = {"model": self._model} if self._model else {}
        others = [part for part in self._distinct_parts if part is not self._model]
        counts = Counter([*entries, *(_entry_name(part.name, with_variant=False) for part in others)])
        for part in others:
            # Another library's file is left out, but a damaged one stays, so that it is reported.
            if part.format.kind != "unknown" or part.format.check().problems:
                name = _entry_name(part.name, with_variant=counts[_entry_name(part.name, with_variant=False)] > 1)
                entries[part.name if name in entries else name] = part
        return entries


def usual_model(folder: Folder) -> Format | None:
    """The weights file or index that Hugging Face's libraries would load from the folder, if there is one such."""
    names = sorted(filter(file_names.model_name, folder.file_names), key=_preference)
    models = set(map(_same_model, names))
    plain = [name for name in names if not _same_model(name).variant]
    if names and names[0] in _PREFERRED_FILES:
        return identify(folder.file(names[0]))
    if len({model.stem for model in models}) == 1 and (plain or len(models) == 1):
        return identify(folder.file((plain or names)[0]))
    return None


def several_models(folder: Folder, names: list[str]) -> NoCheckpointError:
    if not names:
        return NoCheckpointError(f"there is no checkpoint with a model's weights in {folder.path}")
    return NoCheckpointError(f"{folder.path} holds several models, so give the path of one: {abbreviate(names, 20)}")


@contextmanager
def _naming(part: Part) -> Iterator[None]:
    """Report a part's damage under its path in the folder."""
    try:
        yield
    except LimitError as error:
        raise LimitError(f"{part.name}: {error}") from None
    except FormatError as error:
        raise DamageError(Problem(part.name, str(error))) from None


def _has_usual_name(part: Part) -> bool:
    return bool(file_names.model_name(part.format.place.name)) or _ENDING.sub("", part.name) == "model"


def _preference(name: str) -> tuple[int, bool, str]:
    rank = _PREFERRED_FILES.index(name) if name in _PREFERRED_FILES else len(_PREFERRED_FILES)
    return rank, "safetensors" not in name, name


def _same_model(name: str) -> file_names.ModelName:
    """A value that is equal for the files that hold one model in different formats."""
    model = file_names.model_name(name)
    return (
        model._replace(stem=model.stem.replace("pytorch_model", "model")) if model else file_names.ModelName(name, None)
    )


def _entry_name(path: str, *, with_variant: bool) -> str:
    """A part's key in the tree: "unet" for the model in that folder, "optimizer" for "optimizer.pt"."""
    directory, _, name = path.rpartition("/")
    if model := file_names.model_name(name):
        return ".".join(filter(None, (directory or model.stem, model.variant if with_variant else None)))
    return _ENDING.sub("", path)
