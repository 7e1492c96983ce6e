"""Other tools' checkpoints in one folder: which belong together, and which of them to resume from."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ckptkit.readers.tools import file_names
from ckptkit.readers.tools.file_names import EpochAndStep
from ckptkit.readers.tools.items import Item

_LIGHTNING = "lightning"
_COMPANION = re.compile(r"(?<![a-z])(opt|optim|optimizer|scheduler|scaler)(?![a-z])", re.IGNORECASE)
_UNCLEAR = "the order of its series is unclear: neither the names nor the contents tell which is the newest"

OrderKey = tuple[int, ...]


@dataclass(frozen=True)
class Series:
    """Checkpoints whose names differ only in their numbers.

    `members` are oldest first. `choice` is the one to resume from, if there is one and the order is clear.
    """

    members: list[Item]
    choice: Item | None


def arrange(items: Sequence[Item]) -> tuple[list[Item], list[Series]]:
    """The checkpoints that stand alone, and the series. Names that differ only in their numbers make a series."""
    groups, alone = _grouped(sorted(items, key=lambda item: item.path))
    # A script may save model_5.pt and optimizer_5.pt. It can resume only from a number that has both.
    companions = {
        pattern: {file_names.counters_in(_name(each)) for each in group if each.is_sound}
        for pattern, group in groups.items()
        if _COMPANION.search(pattern) and not all(map(_COMPANION.search, groups))
    }

    series = []
    for pattern, group in groups.items():
        own = {file_names.counters_in(_name(each)) for each in group}
        complete = own.intersection(*(numbers for numbers in companions.values() if numbers & own))
        ordered = in_order(group, {each for each in group if file_names.counters_in(_name(each)) not in complete})
        series.append(replace(ordered, choice=None) if pattern in companions else ordered)
    if not companions and any(_has_training_state(each.members) for each in series):
        # Scripts such as diffusers' write a LoRA file for sharing beside each folder that they resume from.
        series = [_as_weights_only(each) if _is_bare_tensors(each.members) else each for each in series]
    return alone, series


def in_order(group: Sequence[Item], incomplete: Collection[Item] = ()) -> Series:
    """One series, in the order of the steps inside its files, or else of the epochs and steps in their names.

    The `incomplete` members are never chosen.
    """
    keys = _order_keys(group)
    ordered = sorted(group, key=lambda each: (each not in keys, keys.get(each, ()), _is_last(each)))
    good = [each for each in ordered if each.is_sound and each.can_resume and each not in incomplete]
    choice = next((each for each in good if each.is_current), good[-1] if good else None)
    rivals = _rivals(good, keys) if choice and not choice.is_current else set()
    counted = _counted_steps(group)
    members = [
        replace(_with_note(each, _UNCLEAR) if each in rivals else each, step=_first_known(each, counted.get(each)))
        for each in ordered
    ]
    return Series(members, None if rivals or choice is None else members[ordered.index(choice)])


def _has_training_state(group: Sequence[Item]) -> bool:
    return any(each.kind in ("trainer", "dcp", "folder", _LIGHTNING) and not each.lacks_state for each in group)


def _is_bare_tensors(group: Sequence[Item]) -> bool:
    return {each.kind for each in group} - {"unknown"} == {"safetensors"}


def _as_weights_only(series: Series) -> Series:
    return Series([each.as_weights_only() for each in series.members], None)


def _grouped(items: Sequence[Item]) -> tuple[dict[str, list[Item]], list[Item]]:
    groups: dict[str, list[Item]] = {}
    alone, aliases = [], []
    has_lightning = any(item.kind == _LIGHTNING for item in items)
    for item in items:
        name = _name(item)
        if item.kind == _LIGHTNING or (has_lightning and name.endswith(".ckpt")):
            groups.setdefault(_LIGHTNING, []).append(item)  # whatever their names, as with last.ckpt
        elif file_names.is_part_of_one(name):
            alone.append(item)
        elif (pattern := file_names.series_pattern(name)) != name:
            groups.setdefault(pattern, []).append(item)
        else:
            aliases.append(item)
    for item in aliases:
        pattern_to_join = _series_of_alias(item, groups)
        (groups.setdefault(pattern_to_join, []) if pattern_to_join else alone).append(item)
    for pattern, (first, *others) in list(groups.items()):
        if not others and pattern != _LIGHTNING and not file_names.is_numbered_checkpoint(_name(first)):
            alone += groups.pop(pattern)
    return groups, sorted(alone, key=lambda item: item.path)


def _series_of_alias(item: Item, groups: dict[str, list[Item]]) -> str | None:
    """The pattern of the series that a name such as "last.pt" joins. None unless its contents can place it there."""

    def is_comparable(group: list[Item]) -> bool:
        sound = [each for each in (*group, item) if each.is_sound]
        fields = {tuple(number is None for number in each.position) for each in sound}
        return len(fields) == 1 and bool(sound[0].position.key)

    if (own := file_names.alias_pattern(_name(item))) is None or (item.is_sound and not item.position.key):
        return None
    if own in groups:
        return own if is_comparable(groups[own]) else None
    ending = os.path.splitext(own)[1]
    alike = [each for each in groups if each.endswith(ending) and not _COMPANION.search(each)]
    return alike[0] if len(alike) == 1 and is_comparable(groups[alike[0]]) else own


def _order_keys(group: Sequence[Item]) -> dict[Item, OrderKey]:
    """A key for each member that can be placed, from the best evidence that all the sound ones have."""
    sound = [each for each in group if each.is_sound] or list(group)
    by_name = _keys_from_names(group)
    with_step = {each: _known_position(each) for each in group if _known_position(each).step is not None}
    if any(each.step is not None for each in sound) and all(each in with_step for each in sound):
        has_epochs = all(with_step[each].epoch is not None for each in sound)
        keys = {each: found.key if has_epochs else found.key[-1:] for each, found in with_step.items()}
        keys = {each: key for each, key in keys.items() if len(key) == 1 + has_epochs}
    elif all(each.epoch is not None and not file_names.position_in(_name(each)).key for each in sound):
        keys = {each: each.position.key[:1] for each in group if each.epoch is not None}
    else:
        return by_name
    keys = {each: (*key, _is_last(each), *by_name.get(each, ())) for each, key in keys.items()}
    # A damaged member's contents say nothing, but its name can place it if the others' names agree with their contents.
    can_place_more = len(keys) < len(by_name) == len(group)
    if can_place_more and sorted(sound, key=keys.__getitem__) == sorted(sound, key=by_name.__getitem__):
        return by_name
    return keys


def _known_position(item: Item) -> EpochAndStep:
    if item.step is not None:
        return item.position
    named = file_names.position_in(_name(item))
    return named._replace(epoch=None) if item.kind == _LIGHTNING else named


def _keys_from_names(group: Sequence[Item]) -> dict[Item, OrderKey]:
    """Labelled epochs and steps, and then the other whole numbers, provided that those all tell the same order."""
    labelled = {each: file_names.position_in(_name(each)).key for each in group}
    counters = {each: file_names.counters_in(_name(each)) for each in group}
    numbered = [each for each in group if counters[each]]
    rows = sorted(counters[each] for each in numbered)
    if all(list(column) == sorted(column) for column in zip(*rows, strict=False)):
        return {each: labelled[each] + counters[each] for each in numbered}
    return {each: key for each, key in labelled.items() if key}


def _is_last(item: Item) -> bool:
    """Whether this is last.ckpt, which Lightning writes after any other file of the same step."""
    return _name(item).startswith("last")


def _rivals(good: list[Item], keys: dict[Item, OrderKey]) -> set[Item]:
    """The good members of which any may be the newest. It is empty if the last of them surely is."""
    if not all(each in keys for each in good):
        return set(good) if len(good) > 1 else set()
    tied = {each for each in good if keys[each] == keys[good[-1]]}
    # Files that record the same position are equally good.
    return tied if len(tied) > 1 and not all(each.position.key for each in tied) else set()


def _counted_steps(group: Sequence[Item]) -> dict[Item, int]:
    """The first whole number that differs between the names, to stand in for a step that nothing labels."""
    counters = {each: file_names.counters_in(_name(each)) for each in group if each.kind != _LIGHTNING}
    counters = {each: numbers for each, numbers in counters.items() if numbers}
    columns = enumerate(zip(*counters.values(), strict=False))
    index = next((index for index, column in columns if len(set(column)) > 1), -1)
    return {each: numbers[index] for each, numbers in counters.items()}


def _first_known(item: Item, counted: int | None) -> int | None:
    step = _known_position(item).step
    return counted if step is None else step


def _with_note(item: Item, note: str) -> Item:
    return replace(item, note="; ".join(filter(None, (item.note, note))))


def _name(item: Item) -> str:
    return os.path.basename(item.path)
