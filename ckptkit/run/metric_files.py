"""The files beside a manifest that hold the metrics which were added after its save.

Each call writes a file of its own, and none is ever changed, so writers need no lock. A name has the checkpoint's id,
since an older release leaves these files behind in a folder that a later save may use again.
"""

import os
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

from ckptkit.errors import FormatError
from ckptkit.run import names
from ckptkit.run.formats import bounded_json, manifest
from ckptkit.storage import Entry, Storage

Added = Mapping[str, dict[str, float] | None]
"""The metrics of each file, by its name. None for one that cannot be read."""

_MAX_SIZE = 16 << 20
_NAME = re.compile(re.escape(names.METRICS_PREFIX) + r"(?P<id>[0-9a-f]{16})-(?P<clock>[0-9]{20})-[0-9a-f]{16}")


def owner(name: str) -> str | None:
    """The id of the checkpoint that a file of this name belongs to. None if it is no file of metrics."""
    match = _NAME.fullmatch(name)
    return match["id"] if match else None


def new_name(checkpoint_id: str, earlier: Iterable[str]) -> str:
    """A name that sorts after the earlier ones, even if this machine's clock is behind."""
    clocks = (int(match["clock"]) + 1 for match in map(_NAME.fullmatch, earlier) if match)
    clock = max([time.time_ns() // 1000, *clocks])
    return f"{names.METRICS_PREFIX}{checkpoint_id}-{clock:020d}-{os.urandom(8).hex()}"


def dump(metrics: dict[str, float] | None) -> bytes:
    """The metrics twice over, so that they survive damage to either half. Unknown metrics give an empty file."""
    if metrics is None:
        return b""
    data = 2 * manifest.seal(bounded_json.dump({"metrics": manifest.metrics_to_json(metrics)}))
    if len(data) > _MAX_SIZE:
        raise ValueError(f"these metrics take {len(data):,} bytes, and one call may add {_MAX_SIZE:,}")
    return data


def read_all(storage: Storage, directory: str, checkpoint_id: str, entries: Mapping[str, Entry]) -> Added:
    """What was added to one checkpoint. It never raises, since no fault here makes a checkpoint damaged."""
    return {
        name: _read(storage, storage.join(directory, name)) if entry.size else None
        for name, entry in entries.items()
        if owner(name) == checkpoint_id
    }


def merged(added: Added) -> dict[str, float]:
    """The latest value of each metric."""
    return {metric: value for name in sorted(added) for metric, value in (added[name] or {}).items()}


def united(first: Added, second: Added) -> Added:
    """What two copies of a checkpoint know together."""
    return {**first, **second, **{name: each for name, each in first.items() if each is not None}}


def may_have_lost(added: Added, metric: str) -> bool:
    """Whether the latest value of a metric may lie in a file that cannot be read."""
    telling = [name for name, each in added.items() if each is None or metric in each]
    return bool(telling) and added[max(telling)] is None


def _read(storage: Storage, path: str) -> dict[str, float] | None:
    try:
        with storage.open(path) as reader:
            data = bounded_json.read_within(reader, _MAX_SIZE)
    except (OSError, FormatError):
        return None
    for half in (data[: data.find(b"\n") + 1], data[len(data) // 2 :]):
        with suppress(FormatError):
            return manifest.parse_metrics(bounded_json.parse_object(manifest.unseal(half), _MAX_SIZE))
    return None
