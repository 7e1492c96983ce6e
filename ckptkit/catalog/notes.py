"""`.run.json`: what a run directory remembers apart from its checkpoints."""

import json
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

from ckptkit.catalog import names
from ckptkit.catalog.names import Slot
from ckptkit.catalog.rules import Best, Every, Last, Rule
from ckptkit.catalog.run import Run
from ckptkit.errors import FormatError, warn
from ckptkit.formats import bounded_json, lineage
from ckptkit.formats.lineage import RollBack

_MAX_SIZE = 1 << 20
_RULES: dict[str, type[Rule]] = {kind.__name__: kind for kind in (Last, Every, Best)}


@dataclass(frozen=True)
class RunNotes:
    keep: tuple[Rule, ...] | None = ()
    """The rules that a manager was last given explicitly. None keeps everything."""
    protected: Slot | None = None
    """This checkpoint and older ones were kept by rules that nobody recorded, so they stay."""
    round: int = 0
    roll_backs: tuple[RollBack, ...] = ()
    """Those that led to `round`, in case all the manifests of that round are lost."""


def read_notes(run: Run) -> RunNotes | None:
    """The run's notes. None if it has none, or none that can be understood."""
    path = run.storage.join(run.path, names.RUN_NOTES)
    try:
        with run.storage.open(path) as reader:
            body = bounded_json.parse_object(bounded_json.read_within(reader, _MAX_SIZE), _MAX_SIZE)
        keep = None if body["keep"] is None else tuple(map(_parse_rule, body["keep"]))
        protected = body["protected"] and names.parse_slot(body["protected"])
        return RunNotes(keep, protected, bounded_json.count(body, "round"), lineage.parse_roll_backs(body))
    except FileNotFoundError:
        return None
    except (FormatError, LookupError, OverflowError, TypeError, ValueError) as error:
        warn(f"{path} is damaged ({error}), so the run's own retention rules are unknown and its history stays")
        return None


def write_notes(run: Run, notes: RunNotes) -> None:
    """The commit that follows syncs the directory, and so makes the notes last."""
    body = {
        "keep": notes.keep and list(map(_dump_rule, notes.keep)),
        "protected": notes.protected and notes.protected.name,
        "round": notes.round,
        "roll_backs": notes.roll_backs,
    }
    storage, path = run.storage, run.storage.join(run.path, names.RUN_NOTES)
    if not storage.can_rename(run.path) and names.RUN_NOTES in storage.names(run.path):
        if not storage.can_remove(run.path):
            return  # nothing can be pruned there, and each manifest has the roll-backs too
        storage.remove(path)  # a run that is found without notes keeps its history
    storage.write_bytes(path, json.dumps(body).encode() + b"\n")


def _dump_rule(rule: Rule) -> dict[str, Any]:
    fields = asdict(rule)
    if isinstance(fields.get("interval"), timedelta):
        fields["seconds"] = fields.pop("interval").total_seconds()
    return {"rule": type(rule).__name__, **fields}


def _parse_rule(entry: Any) -> Rule:
    fields = dict(entry)
    if "seconds" in fields:
        fields["interval"] = timedelta(seconds=fields.pop("seconds"))
    return _RULES[fields.pop("rule")](**fields)
