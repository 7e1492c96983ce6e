"""What `export` takes from one checkpoint of any format: its models, and the files that go beside them."""

import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeVar

from ckptkit.errors import DamageError, Problem
from ckptkit.readers import opening, pretrained, seals, tool_entries
from ckptkit.readers.own_format import OwnFolder
from ckptkit.readers.pretrained import ADAPTER, MODEL
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools.interface import Format, Wanted, identify
from ckptkit.readers.tools.listing import File, Folder, Session
from ckptkit.readers.tools.parts import ADAPTER_CONFIG
from ckptkit.readers.tools.saved_weights import SavedWeights
from ckptkit.run.checked import open_file
from ckptkit.run.formats import seal
from ckptkit.run.formats.manifest import EXTRAS, FileRecord
from ckptkit.run.records import Committed
from ckptkit.run.verification import problems_in
from ckptkit.storage import BLOCK_SIZE
from ckptkit.storage.base import read_bytes
from ckptkit.storage.system import aligned_buffer

T = TypeVar("T")


class Companion(NamedTuple):
    """A file that goes beside the weights, such as a config. `read` gives its bytes, or raises DamageError."""

    read: Callable[[], Iterator[bytes]]
    is_extra: bool = False
    """Whether it is one of a checkpoint's extras, whose damage costs only itself."""


@dataclass(frozen=True)
class Bundle:
    """The models and companions of the checkpoint at `path`, by their paths with "/" in an export.

    The path of a model has no ending, as in "model" and "fast/adapter_model".
    """

    path: str
    models: dict[str, SavedWeights]
    companions: dict[str, Companion] = field(default_factory=dict)


class Bundler:
    """Opens the bundle at a place. Unless it is to be `whole`, that has the wanted model and nothing else."""

    def __init__(self, place: File | Folder, wanted: Wanted, *, whole: bool) -> None:
        self._place, self._whole = place, whole
        is_trainers = isinstance(place, Folder) and not OwnFolder.detect(place) and pretrained.is_trainers(place)
        self._layout = None
        if isinstance(place, Folder) and is_trainers and whole and not wanted.picker:
            with opening.explaining(identify(place)):
                self._layout = pretrained.layout_of(place, wanted.key)
        self._selection = None if self._layout else opening.select(place, wanted)

    def check_limits(self) -> None:
        """See `Selection.check_limits`."""
        if self._selection:
            self._selection.check_limits()

    def read(self, use: Callable[[Bundle], T]) -> T:
        """Call `use` on the checked bundle. See `Selection.read` for what damage does."""
        if selection := self._selection:
            return selection.read(lambda found: use(self._of_format(found, selection.wanted.key)))
        with opening.explaining(identify(self._place)):
            return use(self._of_folder())

    def _of_format(self, found: Format, key: str | None) -> Bundle:
        if self._whole and isinstance(found, OwnFolder):
            return _of_own(found, key)
        weights = found.open_weights(key)
        return Bundle(weights.checkpoint.path if weights.checkpoint else self._place.path, {MODEL: weights})

    def _of_folder(self) -> Bundle:
        folder, layout = self._place, self._layout
        assert isinstance(folder, Folder) and layout is not None
        scope = Scope(folder.session.storage, meter=folder.session.meter)
        sealed = seals.sealed_names(scope, folder) if folder.has_file(seal.NAME) else set()
        if lost := sorted(filter(pretrained.is_shared_file, sealed.difference(folder.entries))):
            raise DamageError(*(Problem(name, "the file is missing") for name in lost))
        for found, _ in layout.models.values():
            found.check_for_reading()
            seals.hold_to_seals(scope, found.files())
        seals.hold_to_seals(scope, layout.files.values())
        return _opened(folder.path, layout)


def _opened(path: str, layout: pretrained.Layout) -> Bundle:
    models = {name: found.open_weights(key) for name, (found, key) in layout.models.items()}
    return Bundle(path, models, {name: Companion(partial(_blocks_of, file)) for name, file in layout.files.items()})


def _of_own(found: OwnFolder, key: str | None) -> Bundle:
    record, session = found.committed, found.place.session
    extras = {file.name.removeprefix(EXTRAS): file for file in record.manifest.extras}
    companions = {name: Companion(partial(_checked_blocks, record, file), True) for name, file in extras.items()}
    if (bundle := _of_tool_entry(record, key, session)) is not None:
        return replace(bundle, companions=companions | bundle.companions)
    models = {MODEL: found.open_weights(key)}
    for folder in (posixpath.dirname(name) for name in extras if posixpath.basename(name) == ADAPTER_CONFIG):
        stem = posixpath.join(folder, ADAPTER)
        if (file := extras.get(name := f"{stem}.safetensors")) is None:
            continue
        if key not in (None, record.manifest.weights_entry):  # it would pass for that other module's adapter
            del companions[name], companions[posixpath.join(folder, ADAPTER_CONFIG)]
        elif not problems_in(record, [file], session.meter):
            adapter = identify(session.place(record.path_of(file)))
            adapter.check_for_reading()
            models[stem] = adapter.open_weights(None)
            del companions[name]
    return Bundle(record.path, models, companions)


def _of_tool_entry(record: Committed, key: str | None, session: Session) -> Bundle | None:
    """The bundle of an entry that Trainer or `save_pretrained` wrote. None if the model lies in no such entry."""
    if (entry := tool_entries.entry_with(record, key)) is None:
        return None
    with tool_entries.checked_folder(record, entry, session.opened) as folder:
        is_known = pretrained.is_trainers(folder) or pretrained.has_config(folder)
        if not is_known or not (layout := pretrained.layout_of(folder, tool_entries.key_within(entry, key))):
            return None
        for found, _ in layout.models.values():
            found.check_for_reading()
        return _opened(record.path, layout)


def _blocks_of(file: File) -> Iterator[bytes]:
    return (read_bytes(file.reader, start, BLOCK_SIZE) for start in range(0, file.reader.size, BLOCK_SIZE))


def _checked_blocks(record: Committed, file: FileRecord) -> Iterator[bytes]:
    with open_file(record, file) as checked:
        buffer = aligned_buffer(checked.buffer_size)
        yield from (bytes(checked.read_block(index, buffer)) for index in range(len(file.blocks)))
