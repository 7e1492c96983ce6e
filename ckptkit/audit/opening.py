"""Opening another tool's checkpoint for `inspect`, `export`, `import` and `load_weights`, with its checks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from ckptkit.audit.report import ADVICE
from ckptkit.audit.scope import Scope
from ckptkit.audit.seals import hold_to_seals
from ckptkit.catalog import backups
from ckptkit.errors import CheckpointError, CorruptCheckpointError, DamageError, FormatError, Problem, abbreviate, warn
from ckptkit.foreign.interface import Format, identify
from ckptkit.foreign.open_files import FileChangedError
from ckptkit.foreign.places import File, Folder
from ckptkit.foreign.tree import Tree
from ckptkit.foreign.weights import pick_weights
from ckptkit.formats.bounded_json import LimitError

T = TypeVar("T")

_MAX_READS = 3


class DamagedInputError(CorruptCheckpointError):
    """Damage that was found while another tool's checkpoint was read. `summary` is the message without the advice."""

    def __init__(self, summary: str) -> None:
        super().__init__(summary)
        self.summary = summary

    def __str__(self) -> str:
        return f"{self.summary}. {ADVICE}"


def select(place: File | Folder, key: str | None = None, *, weights: bool = False) -> tuple[Format, str | None]:
    """The file or folder that a place stands for, and what remains of `key` within it. See `Format.select`."""
    found: Format | None = None
    chosen: Format = identify(place)
    while chosen is not found:
        found = chosen
        with explaining(found):
            chosen, key = found.select(key, weights=weights)
    return chosen, key


def check_limits(found: Format) -> None:
    """Raise if a checkpoint is beyond a limit, before a command spends seconds on importing torch.

    What it parses is kept for the full check, which is also the one to report damage.
    """
    session = found.place.session
    was_quick, session.quick = session.quick, True
    try:
        with suppress(DamagedInputError), explaining(found):
            found.check_for_reading()
    finally:
        session.quick = was_quick


@contextmanager
def checked(found: Format) -> Iterator[Format]:
    """Check a checkpoint, against its seal too if it has one. Damage found in the block is raised in the same words."""
    session = found.place.session
    with explaining(found):
        found.check_for_reading()
        if not session.quick:
            hold_to_seals(Scope(session.storage, meter=session.meter), found.files())
        yield found


@contextmanager
def checked_weights(found: Format, key: str | None) -> Iterator[tuple[Tree, Mapping[Any, Any]]]:
    """The tree of a checkpoint that `select` gave, and the state dict in it."""
    with checked(found):
        tree = found.open()
        yield tree, pick_weights(tree, found.place.path, key)


def use_intact(found: Format, use: Callable[[Format], T]) -> T:
    """Call `use` on a checkpoint. A damaged file gives way to its newest intact backup, with a warning."""
    failures = []
    for candidate in _file_and_backups(found):
        try:
            result = _use_unchanged(candidate, use)
        except DamagedInputError as error:
            failures.append(error.summary)
        else:
            if failures:
                warn(f"{'; '.join(failures)}; loaded the earlier version {candidate.place.path} instead")
            return result
    raise DamagedInputError("; ".join(failures))


def _file_and_backups(found: Format) -> Iterator[Format]:
    session, path = found.place.session, found.place.path
    yield found
    if isinstance(found.place, File):
        for backup in backups.newest_first(session.storage, session.storage.resolve(path)):
            with suppress(FileNotFoundError):  # a save may have rotated it away since it was listed
                yield identify(session.place(backup))


def _use_unchanged(found: Format, use: Callable[[Format], T]) -> T:
    """Start again if someone writes into the checkpoint, or replaces it, while it is used."""
    session, path = found.place.session, found.place.path
    for _ in range(_MAX_READS):
        try:
            return use(found)
        except FileChangedError:
            session.files.close()
            found = identify(session.place(path))
    raise CheckpointError(f"{path} keeps changing while it is read: another process is writing straight into it")


@contextmanager
def explaining(found: Format) -> Iterator[None]:
    """Turn a parser's refusal into an error that names the checkpoint, and that means damage only if it is damage."""
    place = found.place
    try:
        yield
    except LimitError as error:
        raise CheckpointError(f"cannot read {place.path}: {error}") from None
    except (FormatError, DamageError) as error:
        problems = error.problems if isinstance(error, DamageError) else (Problem(place.name, str(error)),)
        causes = [each.message if each.file == place.name else each for each in problems]
        raise DamagedInputError(f"{place.path} is damaged ({abbreviate(causes, 3, '; ')})") from None
