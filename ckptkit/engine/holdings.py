"""Which live objects hold which checkpoint. Saves, restores and `steps` share no other state."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from ckptkit.errors import CheckpointError, abbreviate
from ckptkit.run.records import Checkpoint
from ckptkit.state.files import Files
from ckptkit.state.identity import Identity, anchors, reference_to, weights_names
from ckptkit.state.walk import SCALARS, is_stateful, leaves, show

State = Mapping[str, Any]

_MOST_REMEMBERED = 1024


@dataclass(eq=False)
class _Origin:
    """The checkpoint that some live objects were restored from, or that a finished loop saved them as."""

    checkpoint: Checkpoint
    entries: Collection[str]
    """All the entries of that checkpoint."""
    position: Any
    is_trained_on: bool = False
    """Whether a loop has changed the objects since."""
    plain_state: State | None = None
    """The state itself, if it has no object to be known by."""
    ended_loop: "EndedLoop | None" = None


class EndedLoop(NamedTuple):
    """A loop that has ended on some objects, whether or not it had a step to train."""

    total: int
    has_restored: bool


class _Held(NamedTuple):
    name: str
    identity: Identity
    origin: _Origin


class Start(NamedTuple):
    """How a loop begins."""

    checkpoint: Checkpoint | None
    """None for the newest good one."""
    needs_restore: bool
    warning: str | None = None


class Holdings:
    """A loop or a save goes on from a checkpoint only if its very weights hold that checkpoint."""

    _drawing: ClassVar[list[Identity]] = []
    """The weights that the process's global generators go with: they are in training, or were restored for it."""

    def __init__(self, weights_entry: str | None) -> None:
        self.weights_entry = weights_entry
        self._held: list[_Held] = []
        self._half_restored: list[Callable[[], Any]] = []
        self._in_training: tuple[State, _Origin] | None = None
        self._placeholders: dict[str, Any] = {}

    @contextmanager
    def restoring(self, state: State, entries: Collection[str]) -> Iterator[None]:
        """A block that puts a checkpoint's entries into live objects. If it fails, no save may take those objects."""
        self.note_placeholders(state)
        names = [name for name in state if name in entries]
        whole = self._half_restored and {id(part) for name in names for part in _parts(state[name])}
        try:
            yield
        except BaseException:
            self._half_restored += [reference_to(part) for name in names for part in _parts(state[name])]
            raise
        self._half_restored = [each for each in self._half_restored if each() is not None and id(each()) not in whole]

    def note_placeholders(self, state: State) -> None:
        """Remember the plain values that a script starts with. A new dict that has them again has lost its progress."""
        self._placeholders = {
            name: value for name, value in state.items() if type(value) in SCALARS
        } | self._placeholders

    def note(self, state: State, checkpoint: Checkpoint, entries: Collection[str], position: Any = None) -> None:
        """The state now holds this checkpoint, which has these entries. `position_of` hands `position` back."""

        def is_current(each: _Held) -> bool:
            is_replaced = each.name in state and (each.identity.is_plain or each.identity.is_found_in(state[each.name]))
            return each.identity.is_alive and not is_replaced

        origin = _Origin(checkpoint, entries, position, plain_state=None if self._weights(state) else state)
        new = [_Held(name, Identity(value), origin) for name, value in state.items()]
        self._held = [*filter(is_current, self._held[-_MOST_REMEMBERED:]), *new]

    def note_saved(self) -> None:
        """The run has moved on, so every earlier restore is out of date."""
        self._held, self._in_training = [], None

    def begin_training(self, state: State) -> None:
        """A loop trains this state from where it stands, even if its body puts new tensors in place of the old."""
        self._in_training = None
        self.claim_generators(state)
        if origin := self._origin_of(state):
            origin.is_trained_on, self._in_training = True, (state, origin)

    def end_training(self) -> None:
        self._in_training, Holdings._drawing = None, []

    def note_ended(self, state: State, loop: EndedLoop) -> None:
        if origin := self._origin_of(state):
            origin.ended_loop = loop

    def claim_generators(self, state: State) -> None:
        Holdings._drawing = [Identity(state[name]) for name in self._weights(state)]

    def generators_go_with_others(self, state: State) -> bool:
        """Whether other live weights have claimed the global generators, under any manager."""
        claims = [each for each in Holdings._drawing if each.is_alive]
        return bool(claims) and not any(each.is_found_in(value) for each in claims for value in state.values())

    def has_weights_of(self, first: State, second: State) -> bool:
        """Whether the second state has the very weights of the first, or all its entries if it has no object."""
        if not (weights := [Identity(first[name]) for name in self._weights(first)]):
            return second.keys() >= first.keys()
        return all(any(each.is_found_in(value) for value in second.values()) for each in weights)

    def refuse_half_restored(self, state: State) -> None:
        if names := self._half_restored_entries(state):
            raise CheckpointError(
                f"a restore failed part-way and left a mixed state in {_shown(names)}: restore again, then save"
            )

    def position_of(self, state: State) -> Any:
        """The position of the restore that these very weights go on from. None if a save came since, or none did."""
        origin = self._origin_of(state)
        return origin and origin.position

    def start_of_loop(self, state: State, total: int) -> Start:
        """A loop goes on without a restore only if its weights hold a checkpoint, and have not been trained since."""
        if (origin := self._origin_of(state)) is None:
            return Start(None, needs_restore=True)
        if origin.is_trained_on or self._half_restored_entries(state):
            return Start(origin.checkpoint, needs_restore=True)
        others = [name for name in state if self._is_left_as_it_was(name, state, origin)]
        if (ended := origin.ended_loop) is not None:
            # A requeued script runs through its earlier loops, and does again what it does between them.
            is_of_this_loop = ended.total < origin.checkpoint.step <= total
            is_lacking = ended.has_restored or not set(others).isdisjoint(origin.entries)
            return Start(origin.checkpoint, needs_restore=is_of_this_loop and is_lacking)
        warning = (
            f"steps() goes on from step {origin.checkpoint.step} with the weights as they are, so {_shown(others)} "
            "stays as it is and is not restored. To take it from the checkpoint, call restore() on the whole state "
            "first."
        )
        return Start(origin.checkpoint, needs_restore=False, warning=warning if others else None)

    def _weights(self, state: State) -> list[str]:
        """The entries that a state is known by: its weights, or else its other objects."""
        return weights_names(state, self.weights_entry) or [name for name in state if _has_object(state[name])]

    def _origin_of(self, state: State) -> _Origin | None:
        if (training := self._in_training) is not None and training[0] is state:
            return training[1]
        if not self._held:
            return None
        if not (weights := self._weights(state)):
            return next((each.origin for each in reversed(self._held) if each.origin.plain_state is state), None)
        found = {name: origin for name in weights if (origin := self._find(name, state))}
        if len({each.checkpoint for each in found.values()}) != 1:
            return None
        origin = max(found.values(), key=lambda each: each.is_trained_on)
        # Modules that the checkpoint lacks may stand beside its own, if those are under their saved names.
        is_whole = len(found) == len(weights) or found.keys() == set(weights).intersection(origin.entries)
        return origin if is_whole else None

    def _find(self, name: str, state: State) -> _Origin | None:
        value = state[name]
        # A number or a string is known by its name alone. An object may have moved to another.
        named = (each for each in reversed(self._held) if each.name == name or type(value) not in SCALARS)
        return next((each.origin for each in named if each.identity.is_found_in(value)), None)

    def _is_left_as_it_was(self, name: str, state: State, origin: _Origin) -> bool:
        """Whether an entry beside the weights lacks what the checkpoint has for it, or is a new object."""
        value = state[name]
        # Metrics may have been added between two restores of one checkpoint.
        if (held := self._find(name, state)) is not None and held.checkpoint.created == origin.checkpoint.created:
            return False
        if name not in origin.entries:
            return _has_object(value)
        return type(value) not in SCALARS or value == self._placeholders.get(name, value)

    def _half_restored_entries(self, state: State) -> list[str]:
        if not (parts := {id(part): part for each in self._half_restored if (part := each()) is not None}):
            return []
        return [name for name, value in state.items() if any(id(part) in parts for part in _parts(value))]


def _parts(value: Any) -> list[Any]:
    """What a restore changes in place in an entry: its modules, objects and tensors' memory, or else the container."""
    return list(anchors(value, deep=True)) or ([] if type(value) in SCALARS else [value])


def _has_object(value: Any) -> bool:
    return isinstance(value, Files) or any(is_stateful(leaf) for _, leaf in leaves(value))


def _shown(names: list[str]) -> str:
    return abbreviate([show((name,)) for name in names])
