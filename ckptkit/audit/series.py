"""Other tools' checkpoints in one folder: which belong together, and which is the newest."""

import os
import re
from dataclasses import replace

from ckptkit.audit.report import Item

_NUMBER = re.compile(r"[0-9]{1,18}(?:\.[0-9]+(?=.))?")
_LABELLED = re.compile(r"(?:steps?|iter|iteration|updates?)[=_-]?([0-9]{1,18})", re.IGNORECASE)
_CHECKPOINT_FOLDER = re.compile(r".*(checkpoint|ckpt|step|iter|epoch)[a-z]*[=_-]?[0-9]+.*", re.IGNORECASE)
_PART_OF_ONE = re.compile(r"rank|shard|-of-[0-9]|consolidated|rng_state|random_states", re.IGNORECASE)


def is_numbered_checkpoint(name: str) -> bool:
    return _CHECKPOINT_FOLDER.fullmatch(name) is not None


def in_order(items: list[Item]) -> tuple[list[Item], list[Item | None]]:
    """The items with their steps, each series oldest first; and each series' newest good one."""
    groups: dict[str | None, list[Item]] = {}
    has_lightning = any(item.kind == "lightning" for item in items)
    for item in sorted(items, key=lambda item: item.path):
        name = os.path.basename(item.path)
        if item.kind == "lightning" or (has_lightning and name.endswith(".ckpt")):
            pattern: str | None = "lightning"  # whatever their names, as with last.ckpt
        else:
            pattern = _NUMBER.sub("#", name) if _NUMBER.search(name) and not _PART_OF_ONE.search(name) else None
        groups.setdefault(pattern, []).append(item)
    single, ordered, choices = groups.pop(None, []), list[Item](), list[Item | None]()
    for pattern, group in groups.items():
        if pattern != "lightning" and len(group) == 1 and not is_numbered_checkpoint(os.path.basename(group[0].path)):
            single += group
            continue
        numbered = sorted(with_steps(group, labelled_only=pattern == "lightning"), key=age_key)
        ordered += numbered
        choices.append(next((item for item in reversed(numbered) if item.is_sound and item.can_resume), None))
    return sorted(single, key=lambda item: item.path) + ordered, choices


def age_key(item: Item) -> tuple[float, bool, list[float]]:
    """Lightning writes last.ckpt after any other of the same step. One whose step is lost is taken for new."""
    name = os.path.basename(item.path)
    return float("inf") if item.step is None else item.step, name.startswith("last"), _numbers(name)


def _numbers(name: str) -> list[float]:
    return [float(number) for number in _NUMBER.findall(name)]


def with_steps(group: list[Item], *, labelled_only: bool) -> list[Item]:
    """Where the contents don't say: a number labelled as a step, or else the first that differs between the names."""
    numbers = [_numbers(os.path.basename(item.path)) for item in group]
    position = next((index for index, column in enumerate(zip(*numbers, strict=False)) if len(set(column)) > 1), -1)
    stepped = []
    for item, own in zip(group, numbers, strict=True):
        labelled = _LABELLED.search(os.path.basename(item.path))
        guess = int(labelled[1]) if labelled else None if labelled_only else int(own[position])
        stepped.append(replace(item, step=guess) if item.step is None else item)
    return stepped
