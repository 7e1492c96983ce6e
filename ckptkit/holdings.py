"""Which live objects hold which checkpoint. Saves, restores and `steps` share no other state."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from ckptkit.catalog.position import Position
from ckptkit.catalog.records import Checkpoint
from ckptkit.errors import abbreviate
from ckptkit.state.identity import Identity, weights_names
from ckptkit.state.walk import SCALARS, is_stateful, leaves, show

_MOST_REMEMBERED = 1024


@dataclass(eq=False)
class Origin:
    """Where the contents of some live objects come from."""

    checkpoint: Checkpoint | None
    """What they were restored from, or what a finished loop saved them as. None after any other save."""
    entries: Collection[str] = ()
    """All the entries of that checkpoint."""
    passed_over: Collection[str] = ()
    """Those that the restore left out."""
    position: Position | None = None
    """For the next save. None if the writer is already there."""
    is_trained_on: bool = False
    """Whether a loop has changed the objects since."""
    has_weights: bool = False
    """Whether the objects include the weights, and not only a config or the like."""


class _Held(NamedTuple):
    name: str
    identity: Identity
    origin: Origin


class Start(NamedTuple):
    """How `steps` begins."""

    checkpoint: Checkpoint | None
    """None for the newest good one."""
    needs_restore: bool
    warning: str | None = None


class Holdings:
    def __init__(self, weights_entry: str | None) -> None:
        self.is_mixed = False
        """Whether the last restore failed after it had begun to change live objects."""
        self._weights_entry = weights_entry
        self._held: list[_Held] = []
        self._latest: Origin | None = None
        self._placeholders: dict[str, Any] = {}

    def note_placeholders(self, state: Mapping[str, Any]) -> None:
        """Remember the plain values that a script starts with. A new dict that has them again has lost its progress."""
        self._placeholders = {
            name: value for name, value in state.items() if type(value) in SCALARS
        } | self._placeholders

    def note(self, state: Mapping[str, Any], origin: Origin) -> None:
        """The state now holds what `origin` says."""
        self._remember([_Held(name, Identity(value), origin) for name, value in state.items()], state)
        self._latest = origin
        origin.has_weights = self._weights_entry in state or any(
            isinstance(each, nn.Module) for _, each in leaves(state)
        )

    def weights_of(self, state: Mapping[str, Any]) -> dict[str, Identity]:
        return {name: Identity(state[name]) for name in weights_names(state, self._weights_entry)}

    def note_saved(self, weights: Mapping[str, Identity]) -> None:
        """Note that these weights were saved.

        A save has gone on from where these weights stood, so every earlier restore is out of date.
        """
        saved = Origin(None)
        earlier = [each for each in self._held if each.origin.checkpoint is None and each.name not in weights]
        self._held, self._latest = [*earlier, *(_Held(name, each, saved) for name, each in weights.items())], None

    def note_trained(self, state: Mapping[str, Any]) -> None:
        if origin := self._origin_of(state):
            origin.is_trained_on = True

    def note_first_run(self) -> None:
        """The run has no checkpoint, so new objects do not follow an earlier restore from another run."""
        self._latest = None

    def has_weights_of(self, first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
        """Whether the second state has the very weights of the first, or all its entries if it has no weights."""
        if not (weights := self.weights_of(first).values()):
            return second.keys() >= first.keys()
        return all(any(each.is_found_in(value) for value in second.values()) for each in weights)

    def before_save(self, state: Mapping[str, Any]) -> tuple[Position | None, str | None]:
        """Where a save of this state goes on from, and a warning if a partial restore passed over its weights."""
        if (origin := self._origin_of(state)) is None or origin.checkpoint is None:
            return None, None
        weights = weights_names(state, self._weights_entry) if origin.passed_over else []
        if not (fresh := [name for name in weights if name in origin.passed_over and not self._find(name, state)]):
            return origin.position, None
        return origin.position, (
            f"the restore of {origin.checkpoint.path} passed over {_shown(fresh)}, and it is now saved as part of "
            "that run. If it was meant to go on from there, restore the whole state first."
        )

    def start_of_loop(self, state: Mapping[str, Any]) -> Start:
        """A loop goes on without a restore only if its weights are the ones that were last restored or trained."""
        origin = self._origin_of(state)
        if origin is None or (checkpoint := origin.checkpoint) is None:
            return Start(None, needs_restore=True)
        found = {name: self._find(name, state) for name in state}
        weights = weights_names(state, self._weights_entry)
        if origin.passed_over and not any(map(found.get, weights)) and origin.has_weights:
            return Start(None, needs_restore=True)  # that restore was for a teacher, or for a look at a checkpoint
        others = [name for name, held in found.items() if held is None or held.checkpoint != checkpoint]
        lost = [name for name in others if name in origin.entries and not self._is_set_by_hand(name, state, origin)]
        has_its_weights = set(weights).difference(others) and not set(weights).intersection(lost)
        if self.is_mixed or origin.is_trained_on or (not has_its_weights if weights else lost):
            return Start(checkpoint, needs_restore=True)
        new = [name for name in others if name in lost or (name not in origin.entries and _has_object(state[name]))]
        warning = (
            f"steps() goes on from step {checkpoint.step} with the weights as they are, so {_shown(new)} stays as it "
            "is and is not restored. To take it from the checkpoint, call restore() on the whole state first."
        )
        return Start(checkpoint, needs_restore=False, warning=warning if new else None)

    def _origin_of(self, state: Mapping[str, Any]) -> Origin | None:
        """The origin of the state's weights. Objects that were never seen are taken to follow the latest restore."""
        origins = (self._find(name, state) for name in weights_names(state, self._weights_entry))
        return next(filter(None, origins), self._latest)

    def _find(self, name: str, state: Mapping[str, Any]) -> Origin | None:
        value = state[name]
        # A number or a string is known by its name alone. An object may have moved to another.
        named = (each for each in reversed(self._held) if each.name == name or type(value) not in SCALARS)
        return next((each.origin for each in named if each.identity.is_found_in(value)), None)

    def _is_set_by_hand(self, name: str, state: Mapping[str, Any], origin: Origin) -> bool:
        value = state[name]
        was_restored = type(value) in SCALARS and name not in origin.passed_over
        return was_restored and name in self._placeholders and value != self._placeholders[name]

    def _remember(self, new: list[_Held], state: Mapping[str, Any]) -> None:
        def is_current(each: _Held) -> bool:
            is_replaced = each.name in state and (each.identity.is_plain or each.identity.is_found_in(state[each.name]))
            return each.identity.is_alive and not is_replaced

        self._held = [*filter(is_current, self._held[-_MOST_REMEMBERED:]), *new]


def _has_object(value: Any) -> bool:
    return any(is_stateful(leaf) for _, leaf in leaves(value))


def _shown(names: list[str]) -> str:
    return abbreviate([show((name,)) for name in names])
