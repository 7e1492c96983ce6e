"""The entries of a checkpoint of ckptkit's that other tools wrote, read by the readers of those tools' formats."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import xxhash

from ckptkit.errors import CheckpointError, DamageError, FormatError, NoCheckpointError, UnsupportedStateError
from ckptkit.readers import own_tree
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools import parts
from ckptkit.readers.tools.composite import CompositeFolder
from ckptkit.readers.tools.dcp import DcpFolder
from ckptkit.readers.tools.interface import Format, identify
from ckptkit.readers.tools.lazy_tree import Labelled, Tree, check_expansion
from ckptkit.readers.tools.listing import Folder
from ckptkit.readers.tools.parts import Part
from ckptkit.readers.tools.plain_folder import PlainFolder
from ckptkit.readers.tools.saved_weights import SavedWeights
from ckptkit.run.checked_view import CheckedView
from ckptkit.run.contents import Contents
from ckptkit.run.formats import tool_paths
from ckptkit.run.records import Committed


def whole_tree(contents: Contents, opened: ExitStack) -> Tree:
    """All entries of an open checkpoint. A tool's has its files by path: what each holds, or else its checksum."""
    tree, record = own_tree.tree_of(contents), contents.record
    tree.root.value |= {entry: Labelled("Files", _contents_of(record, entry, opened)) for entry in record.tool_entries}
    return tree


def open_weights(record: Committed, key: str | None, opened: ExitStack) -> SavedWeights | None:
    """The model, or the part that `key` names, if it lies in a tool's files. None if it does not."""
    if (entry := entry_with(record, key)) is None:
        return None
    with checked_folder(record, entry, opened) as folder:
        found, inner_key = select_model(folder, key_within(entry, key))
        found.check_for_reading()
        return replace(found.open_weights(inner_key), checkpoint=record)


def entry_with(record: Committed, key: str | None) -> str | None:
    """The tool's entry that holds the model, or the part that `key` names. None if no tool's does."""
    if key is not None:
        entries = sorted((each for each in record.tool_entries if f"{key}.".startswith(f"{each}.")), key=len)[-1:]
        if not key.startswith("$"):  # the entries of `attach` have such names, which a user need not know
            entries = entries or [each for each in record.tool_entries if each in tool_paths.FRAMEWORKS]
    else:
        entries = [each for each in record.tool_entries if record.manifest.weights_entry in (None, each)]
    if len(entries) > 1:
        raise NoCheckpointError(
            f"{record.path} has no weights entry, and other tools' files under {', '.join(map(repr, entries))}: "
            "pick one with `export --key`, or with load_weights(entry=...)"
        )
    return next(iter(entries), None)


def key_within(entry: str, key: str | None) -> str | None:
    """What remains of `key` within the entry that `entry_with` gave for it."""
    return None if key in (None, entry) else str(key).removeprefix(f"{entry}.")


@contextmanager
def checked_folder(record: Committed, entry: str, opened: ExitStack) -> Iterator[Folder]:
    """A tool's files, of which every byte is checked as it is read. They stay readable until `opened` closes."""
    view = CheckedView(record, entry)
    with _only_our_damage(view):
        yield _root_of(view, opened)


def select_model(folder: Folder, key: str | None) -> tuple[Format, str | None]:
    """The part of a tool's folder that has the model or the entry `key`, and what remains of `key` within it."""
    found: Format | None = None
    chosen: Format = identify(folder)
    if type(chosen) is PlainFolder:  # it is known to be one checkpoint, whatever its name
        chosen, key = CompositeFolder.select(chosen, key, weights=True)
    while chosen is not found:
        found = chosen
        chosen, key = found.select(key, weights=True)
    return chosen, key


def parts_of(folder: Folder) -> Iterator[Part]:
    """The checkpoint files below a tool's folder. A distributed checkpoint is one part."""
    if isinstance(whole := identify(folder), DcpFolder):
        yield Part(".", whole)
    found = parts.parts_below(folder, lambda each: isinstance(each, DcpFolder))
    yield from (each for each in found if isinstance(each, Part))


def _contents_of(record: Committed, entry: str, opened: ExitStack) -> dict[str, Any]:
    view, contents = CheckedView(record, entry), dict[str, Any]()
    unopened = dict(view.files)
    with _only_our_damage(view):
        for name, part in parts_of(_root_of(view, opened)):
            with suppress(CheckpointError):
                part.check_for_reading()
                check_expansion(root := part.open().root)
                contents[name] = root
                for each in part.files():
                    unopened.pop(each.path, None)
    for path, file in unopened.items():
        checksum = xxhash.xxh3_64_hexdigest(" ".join(file.blocks).encode())
        contents[path[len(view.root) + 1 :]] = f"a file of {file.size:,} bytes with the checksum {checksum}"
    return dict(sorted(contents.items()))


def _root_of(view: CheckedView, opened: ExitStack) -> Folder:
    # A quick session, since the view checks every byte.
    return Folder(opened.enter_context(Scope(view, quick=True).session()), view.root)


@contextmanager
def _only_our_damage(view: CheckedView) -> Iterator[None]:
    """Only bytes that differ from those that were saved are damage. What a reader makes of the others is not."""
    try:
        yield
    except CheckpointError as error:
        if view.damage is None and isinstance(error, DamageError | FormatError):
            raise UnsupportedStateError(
                f"{view.root} is as it was saved, but ckptkit cannot read it: {error}"
            ) from None
        if view.damage is None:
            raise
    if view.damage is not None:
        raise view.damage
