"""Weights for sharing: which files an export has, what they replace, and the order in which they appear."""

import errno
import math
import posixpath
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import torch

from ckptkit.errors import DamageError, abbreviate, warn
from ckptkit.readers.bundles import Bundle, Companion
from ckptkit.readers.ownership import is_own_checkpoint
from ckptkit.readers.pretrained import ADAPTER, CONFIG, MODEL
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools.accelerate import AccelerateFolder
from ckptkit.readers.tools.interface import identify
from ckptkit.readers.tools.json_files import MAX_SIZE
from ckptkit.readers.tools.listing import Folder
from ckptkit.readers.tools.parts import ADAPTER_CONFIG
from ckptkit.readers.tools.trainer_folder import TrainerFolder
from ckptkit.run import commit, subfolders
from ckptkit.run.formats import seal
from ckptkit.storage import Storage
from ckptkit.storage.base import read_bytes
from ckptkit.storage.progress import Meter
from ckptkit.storage.streams import write_stream
from ckptkit.weights import export_configs
from ckptkit.weights.averaging import Mean, mismatch
from ckptkit.weights.export_files import SUFFIX, ModelFiles, is_file_of


@dataclass(frozen=True)
class Exported:
    """What an export wrote: its weights files, the number and the bytes of its tensors, and the other files' names.

    `sources` are the checkpoints that it was made from, the newest first.
    """

    sources: list[str]
    files: list[str]
    tensors: int
    size: int
    extras: list[str]


class Export:
    """One export to `destination`, which is a .safetensors file or a directory.

    Without `overwrite`, FileExistsError is raised before anything is written if an earlier export is there.
    """

    def __init__(
        self, storage: Storage, destination: str, dtype: str | None, max_shard_size: int | None, *, overwrite: bool
    ) -> None:
        self._storage, self._max_shard_size, self._overwrite = storage, max_shard_size or math.inf, overwrite
        self._dtype = dtype
        self._directory, self._stem = destination, MODEL
        if destination.endswith(SUFFIX):
            self._directory, name = storage.split(destination)
            self._stem = name.removesuffix(SUFFIX)
        elif destination.endswith((".pt", ".pth", ".bin", ".ckpt")):
            raise ValueError(f"an export is safetensors: name a directory or a {SUFFIX} file, not {destination}")
        self._earlier([self._stem], ())

    def write(self, bundles: Sequence[Bundle], meter: Meter) -> Exported:
        """Export one bundle, or the mean of several. The first is the newest, and gives all that has no mean."""
        with ExitStack() as opened:
            models, companions = self._contents(bundles, opened)
            dtype = getattr(torch, self._dtype) if self._dtype else None
            planned = [ModelFiles(stem, each, dtype, self._max_shard_size) for stem, each in models.items()]
            earlier = self._earlier(models, companions)
            meter.expect(size := sum(sum(each.sizes.values()) for each in planned))
            laid = self._write_files(planned, companions, earlier, meter)
        written = [name for each in planned for name in each.files]
        for each in (each for each in planned if len(each.files) > 1):
            self._sync([each.index])  # the index must not survive a power cut that its shards do not
            self._storage.write_bytes(self._path(each.index), each.index_bytes())
            written.append(each.index)
        for name in set(earlier).difference(written, laid):
            self._storage.remove(self._path(name))
        self._sync(written + laid)
        for message in (message for each in bundles for saved in each.models.values() for message in saved.warnings):
            warn(message)
        if left_out := [name for each in models.values() for name in each.left_out]:
            warn(f"these are not tensors, and were left out: {abbreviate(left_out)}")
        sources, count = [each.path for each in bundles], sum(len(each.sizes) for each in planned)
        return Exported(sources, list(map(self._path, written)), count, size, laid)

    def _contents(self, bundles: Sequence[Bundle], opened: ExitStack) -> tuple[dict[str, Mean], dict[str, Companion]]:
        """The models by their stems, and the files to lay beside them. One that has a model's name gives way."""
        newest = bundles[0]
        for other in bundles[1:]:
            if differing := sorted(newest.models.keys() ^ other.models.keys()):
                raise mismatch(newest, other, f"only one has an intact {differing[0]}{SUFFIX}")
        models = {self._stem if name == MODEL else name: Mean(bundles, name, opened) for name in newest.models}
        companions = {
            name: file for name, file in newest.companions.items() if not any(is_file_of(each, name) for each in models)
        }
        config = export_configs.read_config(companions.get(CONFIG, self._config_there())) if MODEL in models else None
        if config is not None and export_configs.has_pefts_names(models[MODEL].tensors, config):
            if len(models) == 1:
                raise export_configs.peft_beside_base(newest.path)
            del models[MODEL]  # its adapters say all that differs from the base
            companions.pop(CONFIG, None)
        if self._dtype and CONFIG in companions:
            companions[CONFIG] = export_configs.with_dtype(companions[CONFIG], self._dtype)
        return models, companions

    def _config_there(self) -> Companion | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            if self._storage.stat(self._path(CONFIG)).size:
                with self._storage.open(self._path(CONFIG)) as reader:
                    data = read_bytes(reader, 0, min(reader.size, MAX_SIZE))
                return Companion(lambda: iter([data]))
        return None

    def _write_files(
        self, models: list[ModelFiles], companions: dict[str, Companion], earlier: list[str], meter: Meter
    ) -> list[str]:
        """Write all but the indexes, and give the companions' names. None appears until all are written."""
        storage = self._storage
        for folder in self._folders_of([*(name for each in models for name in each.files), *companions]):
            storage.make_dir(folder)
            storage.remove_abandoned(folder)
        with ExitStack() as unpublished:  # the last to be entered is the first to appear
            for model in models:
                for name in model.files:
                    model.write(name, unpublished.enter_context(storage.create(self._path(name))), meter)
            laid = [name for name, file in companions.items() if self._lay(name, file, unpublished)]
            # An index must not be found beside a mixture of old and new shards.
            for index in (each.index for each in models if each.index in earlier):
                storage.remove(self._path(index))
                self._sync([index])
        return laid

    def _lay(self, name: str, file: Companion, unpublished: ExitStack) -> bool:
        try:
            with ExitStack() as unfinished:
                with write_stream(unfinished.enter_context(self._storage.create(self._path(name)))) as stream:
                    for block in file.read():
                        stream.write(block)
                unpublished.push(unfinished.pop_all())
        except DamageError as damage:
            if not file.is_extra:
                raise
            warn(f"{name} is left out, since the checkpoint's extras are damaged ({damage})")
            return False
        return True

    def _earlier(self, stems: Collection[str], companions: Collection[str]) -> list[str]:
        """The files of an earlier export that this one replaces. It raises if it may not."""
        stems, others = set(stems), set(companions)
        if CONFIG in others or ADAPTER in stems:  # from_pretrained would mix an earlier model or adapter with this one
            stems |= {MODEL, ADAPTER}
            others.add(ADAPTER_CONFIG)
        found = []
        with Scope(self._storage).session() as session:
            for prefix in sorted({"", *map(posixpath.dirname, stems | others)}):
                with suppress(FileNotFoundError):
                    folder = Folder(session, self._path(prefix) if prefix else self._directory)
                    paths = [posixpath.join(prefix, name) for name in folder.entries]
                    found += [path for path in paths if path in others or any(is_file_of(each, path) for each in stems)]
            with suppress(FileNotFoundError):
                if _is_checkpoint(Folder(session, self._directory), has_clash=bool(found)):
                    raise ValueError(f"{self._directory} is a checkpoint's own directory: export to another")
        if found and not self._overwrite:
            raise FileExistsError(errno.EEXIST, "It exists; --force replaces it", self._path(found[0]))
        return found

    def _sync(self, names: list[str]) -> None:
        for name in {posixpath.dirname(name): name for name in names}.values():
            commit.sync_ancestors(self._storage, self._path(name))

    def _folders_of(self, names: list[str]) -> list[str]:
        return sorted({self._directory, *(self._storage.split(self._path(name))[0] for name in names)})

    def _path(self, name: str) -> str:
        return subfolders.path_in(self._storage, self._directory, name)


def _is_checkpoint(folder: Folder, *, has_clash: bool) -> bool:
    """Whether an export must leave a folder alone.

    Files that another tool resumes from, or that a seal vouches for, are no earlier export.
    """
    if is_own_checkpoint(folder):
        return True
    return has_clash and (seal.NAME in folder.entries or isinstance(identify(folder), TrainerFolder | AccelerateFolder))
