"""A model in several files, with a Hugging Face index that says which of them holds each tensor."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from ckptkit.errors import DamageError, FormatError, Problem, abbreviate
from ckptkit.readers.tools import file_names, json_files
from ckptkit.readers.tools.interface import FileFormat, Format, identify
from ckptkit.readers.tools.items import MAX_MISSING_LISTED, Item, ItemKind, combined
from ckptkit.readers.tools.lazy_tree import Tree
from ckptkit.readers.tools.listing import File
from ckptkit.readers.tools.saved_weights import pick_weights
from ckptkit.run.formats import bounded_json, weight_index
from ckptkit.run.formats.bounded_json import LimitError
from ckptkit.run.formats.seal import is_inside
from ckptkit.storage.thread_locks import cached_property

_MISSING_SHARD = "this shard is missing: copy or download it again"


class ShardIndex(FileFormat):
    @classmethod
    def detect(cls, file: File) -> bool:
        if file_names.INDEX.fullmatch(file.name) or (file.is_expected and file.name.endswith(weight_index.SUFFIX)):
            return True
        return file.opening.lstrip().startswith(b"{") and b'"weight_map"' in file.opening

    @property
    def kind(self) -> ItemKind:
        return "sharded"

    def shard_names(self) -> Collection[str]:
        """The files that this index stands for, as far as it can be read."""
        with suppress(OSError, FormatError):
            return self._tensors_by_shard.keys()
        return ()

    def examine(self) -> Item:
        parts, problems = [], []
        for name, listed in self._tensors_by_shard.items():
            try:
                shard = self._shard(name)
                parts.append(part := shard.check().with_prefix(name[: name.rfind("/") + 1]))
            except FileNotFoundError:
                problems.append(Problem(name, _MISSING_SHARD))
                continue
            with suppress(LimitError):
                problems += self._other_save(name, listed, shard) if part.is_sound else ()
        return combined(self.place.path, self.kind, parts, problems)

    def check_for_reading(self) -> None:
        problems: list[Problem] = []
        for name, listed in self._tensors_by_shard.items():
            try:
                self._shards[name] = shard = self._shards.get(name) or self._shard(name)
                shard.check_for_reading()
                problems += self._other_save(name, listed, shard)
            except FileNotFoundError:
                problems.append(Problem(name, _MISSING_SHARD))
            except LimitError:
                raise
            except FormatError as error:
                problems.append(Problem(name, str(error)))
            except DamageError as damage:
                problems += damage.problems
        if problems:
            raise DamageError(*problems)

    def open(self) -> Tree:
        tensors: dict[str, Any] = {}
        for shard in self._shards.values():
            tensors |= pick_weights(shard.open(), shard.place.path)
        return Tree(tensors, weights=tensors)

    def files(self) -> list[File]:
        return [self.place, *(file for shard in self._shards.values() for file in shard.files())]

    @cached_property
    def _shards(self) -> dict[str, Format]:
        """The shards that `check_for_reading` has opened."""
        return {}

    @cached_property
    def _tensors_by_shard(self) -> dict[str, set[str]]:
        weight_map = bounded_json.field(json_files.read_object(self.place), "weight_map", dict)
        if not weight_map:
            raise FormatError("it lists no tensor")
        if not all(type(shard) is str for shard in weight_map.values()):
            raise FormatError("it has a shard whose name is not a string")
        tensors: dict[str, set[str]] = {}
        for tensor, shard in weight_map.items():
            tensors.setdefault(shard, set()).add(tensor)
        if not all(map(is_inside, tensors)):
            raise FormatError("it names a shard outside its directory")
        return dict(sorted(tensors.items()))

    def _shard(self, name: str) -> Format:
        shard = identify(self.place.parent.file(name, is_expected=True))
        if isinstance(shard, ShardIndex):
            raise FormatError(f"it names the index {name} as a shard")
        return shard

    @staticmethod
    def _other_save(name: str, listed: set[str], shard: Format) -> list[Problem]:
        if shard.kind == "unknown":
            return [Problem(name, "it is neither a safetensors file nor a torch file")]
        absent = sorted(listed.difference(shard.read_entries(listed)))
        # Some torch shards hold a training checkpoint, with the listed tensors one level down.
        if not absent or (shard.kind != "safetensors" and shard.read_entries(("model", "state_dict"))):
            return []
        return [
            Problem(name, f"it lacks {abbreviate(absent, 3)}, so it is from another save than the index", (*absent,))
        ]


def missing_shards(names: Collection[str]) -> list[Problem]:
    """The gaps in each set of files that are numbered like "-00001-of-00004", for where no index lists them."""
    problems = []
    for stem, count, suffix in _shard_sets(names):
        first = 0 if f"{stem}-00000-of-{count}{suffix}" in names else 1
        expected = (f"{stem}-{number:05d}-of-{count}{suffix}" for number in range(first, first + int(count)))
        problems += [Problem(name, _MISSING_SHARD) for name in expected if name not in names]
        if len(problems) > MAX_MISSING_LISTED:
            break
    return problems[:MAX_MISSING_LISTED]


def missing_indexes(names: Collection[str]) -> list[Problem]:
    """A problem for each model that has shards among `names`, but neither an index nor a single file to load."""
    loadable = set(map(file_names.model_name, names))
    problems = []
    for stem, _, suffix in _shard_sets(names):
        if (model := file_names.model_name(stem + suffix)) and model not in loadable:
            variant = f".{model.variant}" if model.variant else ""
            name = f"{model.stem}.{suffix.rpartition('.')[2]}.index{variant}.json"
            problems.append(Problem(name, "the index of the shards is missing, so the save never finished"))
    return problems


def _shard_sets(names: Collection[str]) -> list[tuple[str, str, str]]:
    sets = {(each["stem"], each["count"], each["suffix"]) for each in map(file_names.SHARD.fullmatch, names) if each}
    return sorted(each for each in sets if file_names.is_checkpoint_file(each[0] + each[2]))
