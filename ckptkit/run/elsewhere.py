"""What a place records of its run's other places, so that a command that sees it alone knows of better checkpoints."""

import math
import socket
from collections.abc import Container, Iterable

from ckptkit.run.abandonment import last_rolled_back
from ckptkit.run.directory import Run
from ckptkit.run.notes import Elsewhere, read_notes
from ckptkit.run.order import Order
from ckptkit.run.records import Committed, is_usable
from ckptkit.run.rules import Best

_MOST_METRICS, _LONGEST_NAME = 200, 200


def summarize(order: Order, run: Run, leaving: Container[str], *, is_home: bool) -> tuple[Elsewhere, ...]:
    """The newest and the best checkpoints that only other places have, once the ids `leaving` have left `run`."""
    outside: dict[str, Committed] = {}
    ranked = []
    for record in order.committed:
        copies = order.copies[record.id]
        usable = [each for each in copies if is_usable(each)] if not record.manifest.has_nan else []
        here = [each for each in usable if each.storage is run.storage]
        if here and record.id not in leaving:
            ranked.append(record)
        elif len(usable) > len(here):
            outside[record.id] = next(each for each in usable if each.storage is not run.storage)
            ranked.append(record)
    if not outside:
        return ()
    leading: dict[str, dict[str, float]] = {ranked[0].id: {}}
    metrics = {name for each in outside.values() for name in each.checkpoint.metrics if len(name) <= _LONGEST_NAME}
    for name in sorted(metrics)[:_MOST_METRICS]:
        scored = [each for each in ranked if not math.isnan(each.checkpoint.metrics.get(name, math.nan))]
        living = [each for each in scored if each.id not in order.abandoned]
        for sign in (1, -1) if scored else ():
            best = min(living or scored, key=lambda each: (sign * each.checkpoint.metrics[name], each.manifest.step))
            leading.setdefault(best.id, {})[name] = best.checkpoint.metrics[name]
    return tuple(
        _entry(outside[key], is_home, key == ranked[0].id, values) for key, values in leading.items() if key in outside
    )


def out_of_sight(entries: Iterable[Elsewhere], order: Order, in_sight: Container[str]) -> tuple[Elsewhere, ...]:
    """Those entries that still lead and lie in none of the places `in_sight`, such as on another machine's disk."""

    def leads(name: str, value: float) -> bool:
        others = [each.checkpoint.metrics[name] for each in order.committed if name in each.checkpoint.metrics]
        return not any(each <= value for each in others) or not any(each >= value for each in others)

    found = {}
    for each in _still_absent(entries, order):
        if each.place not in in_sight or each.host not in (None, socket.gethostname()):
            metrics = {name: value for name, value in each.metrics.items() if leads(name, value)}
            if (is_newest := newer([each], order) is not None) or metrics:
                found[each.id] = each._replace(is_mirror=False, is_newest=is_newest, metrics=metrics)
    return tuple(found.values())


def recorded(run: Run) -> tuple[Elsewhere, ...]:
    notes = read_notes(run, warns=False)
    return notes.elsewhere if notes else ()


def newer(entries: Iterable[Elsewhere], order: Order) -> Elsewhere | None:
    """The run's newest checkpoint, unless this place has gone beyond it or back over it since."""
    first = next((each for each in order.committed if is_usable(each)), None)
    for each in _still_absent(entries, order):
        is_passed = first is not None and first.manifest.step >= each.step and first.clock >= each.clock
        if each.is_newest and not is_passed and not last_rolled_back(order.history, each.step, each.clock):
            return each
    return None


def newer_in_mirror(run: Run) -> Elsewhere | None:
    """The run's newest checkpoint if this directory is stale. A mirror that lags behind a live job is not."""
    entries = [each for each in recorded(run) if each.is_mirror and each.is_newest]
    return newer(entries, Order.of(run)) if entries else None


def better(entries: Iterable[Elsewhere], order: Order, rule: Best) -> Elsewhere | None:
    """The run's best checkpoint by a rule, if it beats this place's."""

    def is_abandoned(entry: Elsewhere) -> bool:
        return last_rolled_back(order.history, entry.step, entry.clock) > order.history.revived.get(entry.id, 0)

    sign = 1 if rule.mode == "min" else -1
    rated = (each for each in _still_absent(entries, order) if rule.metric in each.metrics)
    scores = [((is_abandoned(each), sign * each.metrics[rule.metric], each.step), each) for each in rated]
    best_here = next(iter(order.best(rule)), None)
    score, best = min(scores, key=lambda pair: pair[0], default=(None, None))
    if score is None or best_here is None:
        return best
    here = best_here.checkpoint
    return best if score < (best_here.id in order.abandoned, sign * here.metrics[rule.metric], here.step) else None


def describe(entry: Elsewhere) -> str:
    return entry.place + (f" on {entry.host}" if entry.host not in (None, socket.gethostname()) else "")


def _still_absent(entries: Iterable[Elsewhere], order: Order) -> list[Elsewhere]:
    return [each for each in entries if not any(map(is_usable, order.copies.get(each.id, ())))]


def _entry(record: Committed, is_mirror: bool, is_newest: bool, metrics: dict[str, float]) -> Elsewhere:
    place, host = record.storage.split(record.path)[0], socket.gethostname() if record.storage.has_local_paths else None
    return Elsewhere(place, host, is_mirror, record.id, record.manifest.step, record.clock, is_newest, metrics)
