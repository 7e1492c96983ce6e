"""Which checkpoints a mirror should get: a pure function of what both places hold."""

from collections.abc import Container

from ckptkit.catalog import copying, places, retention
from ckptkit.catalog.names import Slot
from ckptkit.catalog.order import by_preference, is_good
from ckptkit.catalog.places import Records
from ckptkit.catalog.pruning import Rules
from ckptkit.catalog.records import Committed, is_usable
from ckptkit.catalog.rules import Last


def wanted(here: Records, there: Records, rules: Rules, earlier: Container[Slot] = ()) -> dict[Slot, bool]:
    """The directory's checkpoints that the mirror lacks and would keep, the most urgent first.

    Each comes with whether its weights are enough. A mirror that is behind skips what only `Last` would keep, apart
    from the newest checkpoint, the newest good one, and those that are `earlier` than this process.
    """
    mirrored = [record for record in there.values() if isinstance(record, Committed)]
    candidates = {
        slot: record
        for slot, record in here.items()
        if is_usable(record) and not any(_have_diverged(other, record) for other in mirrored)
    }
    if (newest := places.newest_committed(candidates)) is None:
        return {}
    both = {slot: each.checkpoint for slot, each in there.items() if is_usable(each)}
    both |= {slot: each.checkpoint for slot, each in candidates.items()}
    roll_backs = newest.manifest.roll_backs
    preferred = [slot for slot, _ in by_preference(sorted(both, reverse=True), roll_backs)]
    urgent = [preferred[0], *[slot for slot in preferred if is_good(both[slot])][:1]]
    urgent += sorted(retention.before_infinities({slot: both[slot] for slot in preferred}))
    reasons = retention.reasons_to_keep(both, rules or (), roll_backs)

    result = {}
    for slot in filter(candidates.__contains__, dict.fromkeys(urgent + preferred)):
        kept_by = [rule for rule in reasons.get(slot, ()) if slot in earlier or not isinstance(rule, Last)]
        is_whole = rules is None or slot in urgent or candidates[slot].checkpoint.pinned
        weights_only = not is_whole and all(rule.weights_only for rule in reasons.get(slot, ()))
        if (is_whole or kept_by) and not copying.is_copy_of(
            there.get(slot), candidates[slot], weights_only=weights_only
        ):
            result[slot] = weights_only
    return result


def _have_diverged(mirrored: Committed, local: Committed) -> bool:
    """Whether each was written without knowledge of the other. The local one is then no part of the mirror's line."""
    return not places.has_seen(mirrored, local) and not places.has_seen(local, mirrored)
