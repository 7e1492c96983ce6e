"""`.run.json`: what a run directory remembers apart from its checkpoints."""

import json
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime, timedelta
from typing import Any, Literal, NamedTuple, get_args

from ckptkit.errors import FormatError, warn
from ckptkit.run import names
from ckptkit.run.directory import Run
from ckptkit.run.formats import bounded_json, lineage
from ckptkit.run.formats.bounded_json import count
from ckptkit.run.formats.lineage import History, RoundChange
from ckptkit.run.formats.manifest import metrics_to_json
from ckptkit.run.names import Slot
from ckptkit.run.rules import Best, Every, Last, Rule
from ckptkit.storage.urls import without_credentials

_MAX_SIZE = 1 << 20
_RULES: dict[str, type[Rule]] = {kind.__name__: kind for kind in (Last, Every, Best)}

JobState = Literal["running", "finished", "preempted", "failed"]


class JobRecord(NamedTuple):
    """What the run's latest loop was doing at the time `since`, which is in ISO 8601."""

    state: JobState
    since: str
    error: str | None = None
    in_mirror: bool = False
    """Whether this place is that job's mirror, where it holds no lock."""


class MirrorRecord(NamedTuple):
    """Where the mirror stood at the writer's last look: its newest good checkpoint, and why the copy is failing."""

    place: str
    step: int | None = None
    created: str | None = None
    error: str | None = None


class Elsewhere(NamedTuple):
    """A checkpoint that this place lacks, and that is the run's newest or its best by some metric."""

    place: str
    host: str | None
    """The machine whose path `place` is. None for a URL."""
    is_mirror: bool
    """Whether `place` is a mirror of this one, and not the other way round."""
    id: str
    step: int
    clock: int
    is_newest: bool
    metrics: dict[str, float]
    """Those in which it has the lowest or the highest value."""


@dataclass(frozen=True)
class RunNotes:
    keep: tuple[Rule, ...] | None = ()
    """The rules that were given explicitly for this place. None keeps everything."""
    protected: Slot | None = None
    """This checkpoint and older ones were kept by rules that nobody recorded, so they stay."""
    has_committed: bool = False
    """Whether a checkpoint of this run was ever committed here."""
    round: int = 0
    history: History = field(default_factory=History)
    """The roll-backs that led to `round`, in case all the manifests of that round are lost."""
    round_changes: tuple[RoundChange, ...] = ()
    elsewhere: tuple[Elsewhere, ...] = field(default=(), hash=False)
    job: JobRecord | None = None
    mirror: MirrorRecord | None = None

    def for_a_copy(self) -> "RunNotes":
        """What also holds for a copy of the place."""
        best = (each._replace(is_mirror=False, is_newest=False) for each in self.elsewhere if each.metrics)
        return replace(self, elsewhere=tuple(best), job=None, mirror=None)


def error_text(error: BaseException | None) -> str | None:
    """An error as the notes record it."""
    return without_credentials(f"{type(error).__name__}: {error}".removesuffix(": "))[:1000] if error else None


def read_notes(run: Run, *, warns: bool = True) -> RunNotes | None:
    """The run's notes. None if it has none, or none that can be understood."""
    path = run.storage.join(run.path, names.RUN_NOTES)
    try:
        with run.storage.open(path) as reader:
            body = bounded_json.parse_object(bounded_json.read_within(reader, _MAX_SIZE), _MAX_SIZE)
        return RunNotes(
            keep=None if body["keep"] is None else tuple(map(_parse_rule, body["keep"])),
            protected=body["protected"] and names.parse_slot(body["protected"]),
            has_committed=body.get("has_committed") is True,
            round=count(body, "round"),
            history=lineage.parse_history(body),
            round_changes=lineage.parse_round_changes(body),
            elsewhere=tuple(map(_parse_elsewhere, body.get("elsewhere", ()))),
            job=_parse_job(body["job"]) if body.get("job") else None,
            mirror=_parse_mirror(body["mirror"]) if body.get("mirror") else None,
        )
    except FileNotFoundError:
        return None
    except (FormatError, LookupError, OverflowError, TypeError, ValueError) as error:
        if warns:
            warn(f"{path} is damaged ({error}), so the run's own retention rules are unknown and its history stays")
        return None


def write_notes(run: Run, notes: RunNotes) -> None:
    """Replace the run's notes. They last once the directory has been synced, as it is by a commit."""
    body = {
        "keep": notes.keep and list(map(_dump_rule, notes.keep)),
        "protected": notes.protected and notes.protected.name,
        "has_committed": notes.has_committed,
        "round": notes.round,
        "history": vars(notes.history),
        "roll_backs": notes.round_changes,
        "elsewhere": [each._asdict() | {"metrics": metrics_to_json(each.metrics)} for each in notes.elsewhere],
        "job": notes.job and notes.job._asdict(),
        "mirror": notes.mirror and notes.mirror._asdict(),
    }
    storage, path = run.storage, run.storage.join(run.path, names.RUN_NOTES)
    storage.make_dir(run.path)
    if not storage.can_rename(run.path) and names.RUN_NOTES in storage.names(run.path):
        if not storage.can_remove(run.path):
            return  # nothing can be pruned there, and each manifest has the roll-backs too
        storage.remove(path)  # a run that is found without notes keeps its history
    storage.write_bytes(path, json.dumps(body).encode() + b"\n")


def _parse_job(entry: Any) -> JobRecord:
    state = bounded_json.field(entry, "state", str)
    if state not in get_args(JobState):
        raise FormatError(f"{state[:80]!r} is no state of a job")
    return JobRecord(state, _parse_time(entry, "since"), _parse_error(entry), entry.get("in_mirror") is True)


def _parse_mirror(entry: Any) -> MirrorRecord:
    place = bounded_json.field(entry, "place", str)
    if entry.get("step") is None:
        return MirrorRecord(place, error=_parse_error(entry))
    return MirrorRecord(place, count(entry, "step"), _parse_time(entry, "created"), _parse_error(entry))


def _parse_time(entry: Any, key: str) -> str:
    text: str = bounded_json.field(entry, key, str)
    if datetime.fromisoformat(text).tzinfo is None:
        raise FormatError(f"{key!r} has no time zone")
    return text


def _parse_error(entry: Any) -> str | None:
    return None if entry.get("error") is None else str(entry["error"])


def _parse_elsewhere(entry: Any) -> Elsewhere:
    metrics = {name: float(value) for name, value in bounded_json.field(entry, "metrics", dict).items()}
    place, key = (bounded_json.field(entry, name, str) for name in ("place", "id"))
    host = entry["host"] and str(entry["host"])
    step, clock = count(entry, "step"), count(entry, "clock")
    return Elsewhere(place, host, bool(entry["is_mirror"]), key, step, clock, bool(entry["is_newest"]), metrics)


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
