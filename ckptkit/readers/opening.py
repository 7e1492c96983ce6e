"""Opening any tool's checkpoint for `inspect`, `diff`, `export`, `import` and `load_weights`, with its checks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from ckptkit.errors import CheckpointError, DamageError, FormatError, Problem
from ckptkit.readers import backup_fallback
from ckptkit.readers.own_format import OwnFolder
from ckptkit.readers.scope import Scope
from ckptkit.readers.seals import hold_to_seals
from ckptkit.readers.tools.interface import Format, Wanted, identify
from ckptkit.readers.tools.listing import File, Folder
from ckptkit.readers.tools.open_files import FileChangedError
from ckptkit.run.formats.bounded_json import LimitError

T = TypeVar("T")

_MAX_READS = 3


@dataclass(frozen=True)
class Selection:
    """The file, folder or run that holds what is `wanted`. The wanted key is what remains of it within `found`."""

    found: Format
    wanted: Wanted

    def check_limits(self) -> None:
        """Raise if the checkpoint is beyond a limit, before a command spends seconds on importing torch.

        What it parses is kept for the full check, which is also the one to report damage.
        """
        session = self.found.place.session
        was_quick, session.quick = session.quick, True
        try:
            with suppress(DamageError), _as_damage(self.found):
                self.found.check_for_reading()
        finally:
            session.quick = was_quick

    def read(self, use: Callable[[Format], T], *, or_backup: bool = False) -> T:
        """Check the checkpoint, against its seal too if it has one, and call `use` on it.

        Damage that `use` finds counts as if the check had found it. A run then falls back to an earlier checkpoint,
        and with `or_backup` a file to a backup, with a warning.
        """
        place, session = self.found.place, self.found.place.session

        def read_version(path: str) -> T:
            return self._read_unchanged(self.found if path == place.path else identify(session.place(path)), use)

        if or_backup and isinstance(place, File):
            return backup_fallback.read_intact(session.storage, place.path, read_version)
        with explaining(self.found):
            return read_version(place.path)

    def _read_unchanged(self, found: Format, use: Callable[[Format], T]) -> T:
        """Start again if someone writes into the checkpoint, or replaces it, while it is used."""
        session, path = found.place.session, found.place.path
        for _ in range(_MAX_READS):
            try:
                with _as_damage(found):
                    found.check_for_reading()
                    if not session.quick:
                        hold_to_seals(Scope(session.storage, meter=session.meter), found.files())
                    return found.choose(use, self.wanted)
            except FileChangedError:
                session.files.close()
                found = identify(session.place(path))
        raise CheckpointError(f"{path} keeps changing while it is read: another process is writing straight into it")


def select(place: File | Folder, wanted: Wanted) -> Selection:
    """Find what is wanted in a place, which may be of any format. See `Format.select`."""
    is_own = isinstance(place, Folder) and OwnFolder.detect(place)
    if wanted.picker and not is_own:
        raise ValueError(f"{place.path} is not a ckptkit run: --step and --best choose among a run's checkpoints")
    found: Format | None = None
    chosen: Format = OwnFolder(place) if isinstance(place, Folder) and is_own else identify(place)
    key = wanted.key
    while chosen is not found:
        found = chosen
        with explaining(found):
            chosen, key = found.select(key, weights=wanted.weights)
    return Selection(chosen, wanted._replace(key=key))


@contextmanager
def explaining(found: Format) -> Iterator[None]:
    """Turn damage into an error that names the checkpoint, and says what to do."""
    try:
        with _as_damage(found):
            yield
    except DamageError as damage:
        raise backup_fallback.damaged(found.place.session.storage, found.place.path, damage) from None


@contextmanager
def _as_damage(found: Format) -> Iterator[None]:
    """Turn a parser's refusal into DamageError, unless the input is only beyond a limit."""
    try:
        yield
    except LimitError as error:
        raise CheckpointError(f"cannot read {found.place.path}: {error}") from None
    except FormatError as error:
        raise DamageError(Problem(found.place.name, str(error))) from None
