"""Which checkpoints a mirror should get: a pure function of what the run's places hold."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from ckptkit.run import copying, retention
from ckptkit.run.inventory import Index
from ckptkit.run.order import Order, is_good
from ckptkit.run.records import Committed, is_usable
from ckptkit.run.rules import Last, Rules


class Transfer(NamedTuple):
    source: Committed
    present: Committed | None
    """The mirror's copy, if it has one that is damaged or lacks something."""
    weights_only: bool
    is_urgent: bool


def urgent(order: Order, here: Index, writer: str) -> list[Committed]:
    """What a mirror must have whatever its rules say: the newest checkpoint of the directory, and the newest good one.

    Those are the last that `writer` saved. Before it has saved, they count only if no place has one that goes further.
    """

    def candidates() -> Iterator[Committed]:
        yield from (each for each in order.latest_first if _is_by(each, writer) and each.id in here.file_counts)
        yield from (each for each in order.committed if any(map(is_usable, order.copies[each.id])))

    newest, good = next(candidates(), None), next((each for each in candidates() if is_good(each.checkpoint)), None)
    keys = dict.fromkeys(each.id for each in (newest, good) if each is not None)
    return [here.by_id[key] for key in keys if key in here.file_counts]


def wanted(
    order: Order, here: Index, there: Index, rules: Rules, writer: str, followed: Container[str] = ()
) -> list[Transfer]:
    """The directory's checkpoints that the mirror lacks and would keep, the most urgent first.

    It asks the retention that prunes the mirror, so nothing is copied only to be removed. A mirror that is behind skips
    those of this `writer`'s saves that only `Last` would keep.
    """
    differing = here.file_counts.items() - there.file_counts.items()
    lacking = {key: here.by_id[key] for key, count in differing if count > there.file_counts.get(key, 0)}
    first = [each.id for each in urgent(order, here, writer) if each.id in lacking] if lacking else []
    transfers = [Transfer(lacking[key], there.by_id.get(key), False, True) for key in first]
    if len(first) == len(lacking):
        return transfers

    kept = (each.id for each in order.committed if each.id in lacking or each.id in there.file_counts)
    records = {key: lacking.get(key) or there.by_id[key] for key in kept}
    both, finite = {key: each.checkpoint for key, each in records.items()}, retention.before_infinities(records)
    given_up = retention.decide(both, rules, order.abandoned)
    reasons = retention.reasons_to_keep(both, rules or (), order.abandoned)
    for key in (key for key in both if key in lacking and key not in first):
        source, removal = lacking[key], given_up.get(key)
        is_kept = rules is None or any(
            not (isinstance(rule, Last) and _is_by(source, writer)) for rule in reasons.get(key, ())
        )
        if source.checkpoint.pinned or key in finite or key in followed:
            transfers.append(Transfer(source, there.by_id.get(key), False, False))
        elif is_kept and (removal is None or removal.action == "thin"):
            weights_only = removal is not None and source.can_be_thinned
            if not copying.is_copy_of(there.by_id.get(key), source, weights_only=weights_only):
                transfers.append(Transfer(source, there.by_id.get(key), weights_only, False))
    return transfers


def _is_by(record: Committed, writer: str) -> bool:
    return record.manifest.lineage is not None and record.manifest.lineage.writer == writer
