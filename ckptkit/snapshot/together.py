"""Ranks and one directory: seeing each other's files, and reading the same checkpoint."""

import errno
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, replace
from typing import Any

from ckptkit.catalog import names
from ckptkit.catalog.checked import IncompleteFileError
from ckptkit.catalog.choice import Choice
from ckptkit.catalog.records import Record, Status, inspect, read_manifest
from ckptkit.catalog.run import Run, has_place
from ckptkit.errors import CheckpointError, DamageError, FormatError, Problem, abbreviate
from ckptkit.formats.manifest import Manifest
from ckptkit.ranks import Collective, failures
from ckptkit.snapshot.read import Contents
from ckptkit.storage import Entry

Read = Callable[[Record], Contents]

_LONGEST_GRACE = 3.0


def eventually(call: Collective, condition: Callable[[], bool]) -> bool:
    """Network file systems can show a new file to one machine seconds before another."""
    deadline, pause = time.monotonic() + call.patience, 0.005
    while True:
        with suppress(FileNotFoundError):
            if condition():
                return True
        if time.monotonic() >= deadline:
            return False
        call.progress()
        time.sleep(pause)
        pause = min(pause * 2, 0.5, call.patience / 8)


def await_sight(call: Collective, run: Run, path: str) -> None:
    """For a file that rank 0 has just made."""

    def is_there() -> bool:
        with suppress(FileNotFoundError), run.storage.open(path):
            return True
        run.storage.names(run.path)  # listing refreshes a client's cached absence
        return False

    if not call.is_leader and not eventually(call, is_there):
        raise CheckpointError(_not_shared(call, run))


def await_files(call: Collective, run: Run, directory: str, manifest: Manifest) -> None:
    """Rank 0 commits only what it can see."""

    def lacking() -> list[str]:
        entries = run.storage.entries(directory)
        return [file.name for file in manifest.files if entries.get(file.name, Entry(None)).size != file.size]

    if call.size > 1 and not eventually(call, lambda: not lacking()):
        raise CheckpointError(f"cannot see {abbreviate(lacking(), 3)}, which other ranks wrote to {directory}")


def check_directory_is_shared(call: Collective, run: Run) -> None:
    """After a `gather`. Without it, nodes with a disk each could all take a run for a first one."""
    probe = None
    try:
        if call.is_leader and call.size > 1:
            try:
                run.storage.make_dir(run.path)
                probe = names.PROBE_PREFIX + os.urandom(8).hex()
                run.storage.create_exclusive(run.storage.join(run.path, probe), probe.encode())
            except OSError as error:  # a reader need not be able to write
                if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT):
                    raise
                probe = None
        if shown := call.broadcast(probe):
            await_sight(call, run, run.storage.join(run.path, shown))
        call.gather(None)
    finally:
        if probe:
            with suppress(OSError):
                run.storage.remove(run.storage.join(run.path, probe))


def choose_together(
    call: Collective, run: Run, read: Read, choose: Callable[[Run, Read], Choice[Contents] | None]
) -> Choice[Contents] | None:
    """After a `gather`. Rank 0 runs `choose`; each checkpoint that it tries, every rank reads."""
    if not call.is_leader:
        return _follow(call, run, read)
    patient = replace(run, patient_until=time.monotonic() + min(call.patience, _LONGEST_GRACE))
    choice = choose(patient, lambda record: _lead(call, run, read, record))
    call.broadcast({"warnings": choice and choice.warnings})
    return choice


def _lead(call: Collective, run: Run, read: Read, record: Record) -> Contents:
    if record.problems:
        raise DamageError(*record.problems)
    name, thinned = run.storage.split(record.path)[1], names.THINNED_NOTE in record.entries
    call.broadcast({"read": name, "created": record.checkpoint.created.isoformat(), "thinned": thinned})
    contents, outcome = _attempt(lambda: read(record))
    outcomes = call.gather(outcome)
    problems = dict.fromkeys(
        Problem(file, text, tuple(tensors)) for each in outcomes for file, text, tensors in each or ()
    )
    if blind := [call.members[rank] for rank, each in enumerate(outcomes) if each is None]:
        now = inspect(run.storage, record.path)
        if has_place(now) and now.files == record.files and not now.problems:  # so neither pruned nor damaged
            raise failures.as_error(failures.combine(dict.fromkeys(blind, failures.Failure(_not_shared(call, run)))))
        problems |= dict.fromkeys(now.problems or [Problem(names.MANIFEST, "the file is missing")])
    if problems or contents is None:
        raise DamageError(*problems)
    return contents


def _follow(call: Collective, run: Run, read: Read) -> Choice[Contents] | None:
    found: list[tuple[Record, Contents]] = []
    outcomes: list[Any] = []

    def try_to_read() -> bool:
        path = run.storage.join(run.path, order["read"])
        try:
            manifest = read_manifest(run.storage, path)
        except FormatError:
            return False  # rank 0 found it intact, so this is a stale view
        if manifest.created.isoformat() != order["created"]:
            return False
        # Not a listing: with thousands of ranks, each would look at every other's files.
        entries = {names.THINNED_NOTE: Entry(0)} if order["thinned"] else {}
        record = Record(path, names.parse_slot(order["read"]), Status.COMMITTED, entries, manifest)
        contents, outcome = _attempt(lambda: read(record), may_be_late=True)
        found.extend([(record, contents)] if contents else [])
        outcomes.append(outcome)
        return outcome is not None

    while "read" in (order := call.broadcast(None)):
        found.clear()
        call.gather(outcomes[-1] if eventually(call, try_to_read) else None)
    return None if order["warnings"] is None else Choice(*found[0], order["warnings"])


def _attempt(read: Callable[[], Contents], may_be_late: bool = False) -> tuple[Contents | None, list[Any] | None]:
    """What was read, and the problems found; None for those if a file can't be seen yet."""
    try:
        return read(), []
    except DamageError as damage:
        is_late = may_be_late and isinstance(damage, IncompleteFileError)
        return None, None if is_late else list(map(astuple, damage.problems))


def _not_shared(call: Collective, run: Run) -> str:
    return (
        f"cannot see in {run.path} what rank {call.members[0]} sees there, after {call.patience:g} s. "
        "All ranks must use the same directory, on a file system that they share."
    )
