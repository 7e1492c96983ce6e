"""The checkpoint files in a folder, and the folder's contents as one item or one tree."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ckptkit.errors import Problem
from ckptkit.readers.tools import file_names, json_files, shard_index
from ckptkit.readers.tools.interface import Format, identify
from ckptkit.readers.tools.items import Item
from ckptkit.readers.tools.listing import File, Folder
from ckptkit.readers.tools.shard_index import ShardIndex

ADAPTER_CONFIG = "adapter_config.json"


class Part(NamedTuple):
    """A checkpoint file or folder. `name` is its path with "/" from the folder that it was found in."""

    name: str
    format: Format

    def check(self) -> Item:
        """Check this part. The problems name their files from the folder that it is a part of."""
        is_file = isinstance(self.format.place, File)
        return self.format.check().with_prefix(self.name[: self.name.rfind("/") + 1] if is_file else f"{self.name}/")


def files_in(folder: Folder, skipped: Collection[str] = ()) -> Iterator[Format]:
    """The checkpoint files directly in a folder. An index stands for its shards."""
    covered = set(skipped)
    for name in sorted(folder.file_names, key=lambda name: not name.endswith(".json")):
        if name not in covered and (found := identify(folder.file(name))).is_checkpoint:
            covered.update(found.shard_names() if isinstance(found, ShardIndex) else ())
            yield found


def check_files_in(folder: Folder, skipped: Collection[str] = ()) -> Iterator[Item]:
    for found in files_in(folder, skipped):
        with suppress(FileNotFoundError):  # it was rotated away since it was listed
            yield found.check()


def parts_below(folder: Folder, is_unit: Callable[[Format], bool]) -> Iterator[Part | tuple[str, Folder]]:
    """Each checkpoint file in and below a folder, and each folder that was searched, with its prefix.

    A subfolder that `is_unit` is one part. Links to folders are not followed.
    """
    pending = [("", folder, folder.folder_names)]
    while pending:
        prefix, current, subfolders = pending.pop()
        yield prefix, current
        yield from (Part(prefix + found.place.name, found) for found in files_in(current))
        inner = []
        for name in (name for name in subfolders if not current.entries[name].is_link):
            found = identify(current.folder(name))
            if is_unit(found):
                yield Part(prefix + name, found)
            else:
                inner.append((f"{prefix}{name}/", found.place, found.folders_to_search()))
        pending += reversed(inner)


def layout_problems(folder: Folder, *, needs_index: bool) -> list[Problem]:
    """What is wrong between the files of one folder: missing shards and indexes, and a model's broken configuration."""
    names = set(folder.file_names)
    indexes = (ShardIndex(folder.file(name)) for name in names if file_names.INDEX.fullmatch(name))
    # An index reports the shards that it lists, if they are missing.
    problems = shard_index.missing_shards(names.union(*(index.shard_names() for index in indexes)))
    if needs_index or "config.json" in names:
        problems += shard_index.missing_indexes(names)
    # Other programs have a config.json too, and it may hold anything.
    if {"model_index.json", "scheduler_config.json", "trainer_state.json"} & names or any(
        map(file_names.model_name, names)
    ):
        problems += json_files.config_problems(folder)
    return problems


def lost_adapters(folders: Iterable[Folder]) -> list[Problem]:
    """A problem for each folder of a named peft adapter that has its configuration, but no weights."""
    return [
        Problem(f"{folder.name}/adapter_model.safetensors", "this adapter's weights are missing")
        for folder in folders
        if ADAPTER_CONFIG in folder.file_names and not any(map(file_names.model_name, folder.file_names))
    ]


def with_prefix(prefix: str, problems: list[Problem]) -> list[Problem]:
    return [replace(problem, file=prefix + problem.file) for problem in problems]
