"""Noticing that a script's settings were changed since its run began, and that a restore put the old ones back.

Starting values are compared with starting values, so that a schedule's own progress stays silent. An object's starting
values are those that it has when a restore first sees it.
"""

import inspect
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from itertools import islice
from pathlib import PurePath
from typing import Any

from numpy import ndarray
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ckptkit.errors import abbreviate
from ckptkit.state import flags, instances
from ckptkit.state.walk import NAMESPACES, SCALARS, Path, children, is_stateful, leaves, show, unmarked

Settings = dict[str, str]
"""By name, each value as text."""

_PROGRESS = ("last_epoch", "optimizer", "params", "param_names", "initial_lr")
_DERIVED = ("total_size", "step_ratio")
"""CyclicLR keeps these in place of its step sizes."""
_MOST_SETTINGS, _LONGEST_LIST, _DEEPEST = 2000, 64, 3


@dataclass
class _Start:
    of_script: Settings
    of_run: Settings = field(default_factory=dict)
    """What the run began with, once a restore has told."""
    has_warned: bool = False


_starts: dict[int, _Start] = {}
_without_weak_references: deque[Any] = deque()


def note_starting_values(state: Mapping[str, Any]) -> None:
    """Remember the settings that the script has given its objects. Call it before a restore changes them."""
    flags.note_starts(state)
    for _, value in _configurable(state):
        _start_of(value, is_fresh=not (isinstance(value, Optimizer) and value.state))


def to_record(state: Mapping[str, Any]) -> dict[str, Settings]:
    """The run's starting values, for a save. A setting that now has the script's value has been adopted."""
    recorded = {}
    for path, value in _configurable(state):
        start, present = _start_of(value, is_fresh=False), _settings(value)
        adopted = {name: text for name, text in start.of_script.items() if present.get(name) == text}
        recorded[show(path)] = start.of_script | start.of_run | adopted
    return {where: settings for where, settings in recorded.items() if settings}


def starts_by_place(state: Mapping[str, Any]) -> dict[str, _Start]:
    """The starting values by key path, for `changes_undone`. Call it before a restore replaces frozen configs."""
    return {show(path): _start_of(value, is_fresh=False) for path, value in _configurable(state)}


def changes_undone(state: Mapping[str, Any], starts: dict[str, _Start], recorded: Any) -> list[str]:
    """After a restore: a warning for each object whose changed settings it has put back."""
    messages = []
    for path, value in _configurable(state):
        of_run = recorded.get(show(path)) if isinstance(recorded, dict) else None
        if (start := starts.get(show(path))) is None or not isinstance(of_run, dict):
            continue
        _remember(value, start)
        start.of_run, present = {str(name): str(text) for name, text in of_run.items()}, _settings(value)
        is_config = not isinstance(value, Optimizer | LRScheduler)
        undone = [
            _describe(name, text, present.get(name))
            for name, text in start.of_script.items()
            if present.get(name) != text and (of_run[name] != text if name in of_run else is_config)
        ]
        if undone and not start.has_warned:
            start.has_warned = True
            remedy = (
                "To record flags without restoring them, take them out of the state and pass them as info="
                if is_config
                else "To change them, call restore() first and set them afterwards, or put a new one in the state then"
            )
            messages.append(
                f"the script's settings for {show(path)} were changed since the run began, and the restore put the "
                f"old ones back: {abbreviate(undone, 6, '; ')}. {remedy}."
            )
    return messages


def _describe(name: str, wanted: str, present: str | None) -> str:
    if present is None:
        return f"{name} was removed"
    # A string may be a token, and warnings are logged.
    return f"{name} was overwritten" if "'" in wanted + present else f"{name} is {present} again, not {wanted}"


def _configurable(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """A state's optimizers, schedulers and configs. Any dict of plain data counts as a config."""
    value = unmarked(value)
    if isinstance(value, Optimizer | LRScheduler):
        yield path, value
    elif not is_stateful(value) and not isinstance(value, Tensor | deque):
        kind = instances.kind_of(type(value))
        is_plain_dict = type(value) is dict and bool(path) and not _holds_objects(value)
        if is_plain_dict or isinstance(value, NAMESPACES) or kind not in (None, "enum"):
            yield path, value
        contents = children(value) if len(path) < _DEEPEST else None
        for key, child in islice((contents or {}).items(), _LONGEST_LIST):
            for inner, found in () if type(child) in SCALARS else _configurable(child, (*path, key)):
                is_in_dict = type(value) is dict and not is_plain_dict
                if isinstance(found, Optimizer | LRScheduler) or not path or is_in_dict:
                    yield inner, found


def _holds_objects(value: Any) -> bool:
    return any(is_stateful(leaf) or isinstance(leaf, Tensor | ndarray) for _, leaf in leaves(value))


def _start_of(value: Any, *, is_fresh: bool) -> _Start:
    if id(value) not in _starts:
        _remember(value, start := _Start(_settings(value) if is_fresh else _lasting_settings(value)))
        return start
    return _starts[id(value)]


def _remember(value: Any, start: _Start) -> None:
    if id(value) not in _starts:
        try:
            weakref.finalize(value, _starts.pop, id(value), None).atexit = False
        except TypeError:  # held for a while instead, so that its id stays its own
            if _holds_objects(value):
                return
            _without_weak_references.append(value)
            if len(_without_weak_references) > _LONGEST_LIST:
                _starts.pop(id(_without_weak_references.popleft()))
    _starts[id(value)] = start


def _lasting_settings(value: Any) -> Settings:
    """The starting values that can still be told from an object that may have been in use."""
    if isinstance(value, Optimizer):
        defaults = {name: _text(each) for name, each in value.defaults.items() if not isinstance(each, Tensor)}
        is_scheduled = all("initial_lr" in group for group in value.param_groups)
        return {
            label: text
            for label, text in _settings(value).items()
            if ((name := label.split()[0]) == "lr" and is_scheduled) or defaults.get(name) == text
        }
    return _settings(value) if isinstance(value, LRScheduler) and type(value).__module__.startswith("torch.") else {}


def _settings(value: Any) -> Settings:
    if isinstance(value, Optimizer):
        found = {
            name + f" of group {number}" * bool(number): group.get("initial_lr", each) if name == "lr" else each
            for number, group in enumerate(value.param_groups)
            for name, each in group.items()
            if name not in _PROGRESS
        }
    elif isinstance(value, LRScheduler):
        found = dict(_arguments_of(value))
    else:
        found = dict(islice(_flattened(value, ""), _MOST_SETTINGS))
    return {name: text for name, each in found.items() if (text := _text(each)) is not None}


def _arguments_of(scheduler: LRScheduler, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The attributes that are named after its constructor's arguments, and those of the schedulers inside it."""
    arguments = inspect.signature(type(scheduler).__init__).parameters
    for attribute, each in vars(scheduler).items():
        if (name := attribute.removeprefix("_")) == "schedulers":
            for number, inner in enumerate(each):
                yield from _arguments_of(inner, f"{prefix}schedulers[{number}].")
        elif (name in arguments or name in _DERIVED) and name not in _PROGRESS:
            yield prefix + name, sorted(each.elements()) if hasattr(each, "elements") else each


def _flattened(value: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    kind = instances.kind_of(type(value))
    if kind == "omegaconf":
        value, kind = instances.take_apart(value).state, None
    is_nested = isinstance(value, (dict, *NAMESPACES)) or kind not in (None, "enum")
    if not is_nested or is_stateful(value) or prefix.count(".") > 2 * _DEEPEST:
        yield from [] if isinstance(value, Tensor) else [(prefix.removesuffix("."), value)]
        return
    contents = instances.attributes_of(value) if kind and not instances.is_opaque(type(value)) else children(value)
    for key, child in (contents or {}).items():
        if not str(key).startswith("_") and key != "transformers_version":
            yield from _flattened(child, f"{prefix}{key}.")


def _text(value: Any) -> str | None:
    """A setting as text that is the same in every process. None for anything that is no plain setting."""
    if isinstance(value, Tensor):
        return f"{value.item():.7g}" if value.numel() == 1 and value.is_floating_point() else None
    if type(value) in (list, tuple) and len(value) <= _LONGEST_LIST:
        items = list(map(_text, value))
        return None if None in items else f"[{', '.join(map(str, items))}]"
    if isinstance(value, Enum | PurePath):
        return repr(str(value))
    return repr(value)[:200] if type(value) in SCALARS else None
