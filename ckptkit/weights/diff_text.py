"""A comparison of two checkpoints, as rows of text."""

from ckptkit.weights.differences import Comparison, Difference

_MOST_FOR_AN_ENTRY = 12


def summary(comparison: Comparison) -> list[tuple[str, str]]:
    """A row for each entry of a comparison: its name, and whether and how much it differs."""
    rows = []
    for entry, found in comparison.by_entry().items():
        total = comparison.counts[entry]
        if not found:
            rows.append((entry, "equal"))
        elif _is_one_sided(found, total):
            rows.append((entry, found[0].kind))
        elif total == 1:
            rows.append((entry, describe(found[0])))
        else:
            largest = max((each.largest or 0.0 for each in found if each.distance), default=0.0)
            by = f", by up to {largest:.3g}" if largest else ""
            rows.append((entry, f"{len(found):,} of {total:,} values and tensors differ{by}"))
    return rows


def details(comparison: Comparison, limit: int = _MOST_FOR_AN_ENTRY) -> list[tuple[str, str]]:
    """Rows for the first differences in each entry that the summary does not tell in full."""
    rows = []
    for entry, found in comparison.by_entry().items():
        if comparison.counts[entry] > 1 and not _is_one_sided(found, comparison.counts[entry]):
            rows += [(label(each), describe(each)) for each in found[:limit]]
            if len(found) > limit:
                rows.append((entry, f"and {len(found) - limit:,} more"))
    return rows


def label(difference: Difference) -> str:
    return ".".join(difference.keys) + (f" on rank {difference.rank}" if difference.rank else "")


def describe(difference: Difference) -> str:
    a, b = difference.a, difference.b
    if a is None or b is None:
        return f"{difference.kind}: {a or b}"
    sides = f"{a} in A, {b} in B"
    if not difference.elements or (difference.of == 1 and a != b):
        return sides
    elements = f"{difference.elements:,} of {difference.of:,} elements differ"
    elements += f", by up to {difference.largest:.3g}" if difference.largest else ""
    return elements if a == b else f"{sides}; {elements}"


def _is_one_sided(found: list[Difference], total: int) -> bool:
    return len(found) == total and {each.kind for each in found} in ({"only in A"}, {"only in B"})
