"""A simple model of one run in several places. It knows every save's parent, and nothing of names, rounds or clocks."""

from dataclasses import dataclass, field
from typing import NamedTuple

import ckptkit


class RollBack(NamedTuple):
    base: int
    first_save: int


@dataclass
class Save:
    """Saves are known by their marks, which rise with time."""

    step: int
    kind: str
    loss: float
    line: frozenset
    """Its own mark, and those of all that it descends from."""
    roll_backs: frozenset
    """Those that its writer knew of."""
    possible_roll_backs: frozenset


class Copy(NamedTuple):
    mark: int
    folder: str
    checkpoint: ckptkit.Checkpoint
    is_intact: bool
    seems_intact: bool

    @property
    def is_whole(self):
        return not (self.checkpoint.weights_only or self.checkpoint.has_nan)


@dataclass
class View:
    """What one place holds, by a full read."""

    copies: list = field(default_factory=list)
    damaged: set = field(default_factory=set)
    """The names of the folders."""

    @classmethod
    def of(cls, place, name):
        try:
            items = place.verify(name).items if place.names(name) else []
        except ckptkit.NoCheckpointError:
            items = []
        listed = {each.path for each in place.manager(name).checkpoints()} if items else set()
        view = cls()
        for item in items:
            folder = item.path.rpartition("/")[2]
            view.damaged.update([folder] if item.status in ("damaged", "unreadable") else [])
            if item.checkpoint is not None:
                mark = int(item.checkpoint.metrics["mark"])
                view.copies.append(Copy(mark, folder, item.checkpoint, item.status == "ok", item.path in listed))
        return view

    def marks(self):
        return {each.mark for each in self.copies}

    def good(self):
        return [each for each in self.copies if each.is_intact and each.is_whole]

    def seeming(self):
        """Those that nobody has found to be damaged."""
        return [each for each in self.copies if each.seems_intact or each.is_intact]

    def furthest(self, among):
        return max((each.checkpoint.step for each in among if each.is_whole), default=-1)


class Model:
    def __init__(self):
        self.saves = {}
        self.in_doubt = set()
        """Saves that a fallback may have passed over, or may have revived."""

    def rank(self, mark):
        return self.saves[mark].step, mark

    def known_roll_backs(self, views):
        """Those that the places' checkpoints record for certain, and those that they may."""
        saves = [self.saves[mark] for view in views for mark in view.marks()]
        return (
            frozenset().union(*(each.roll_backs for each in saves)),
            frozenset().union(*(each.possible_roll_backs for each in saves)),
        )

    def is_living(self, mark, possible):
        later = (each for each in possible if each.first_save > mark)
        return mark not in self.in_doubt and all(mark in self.saves[each.base].line for each in later)

    def is_abandoned(self, mark, certain, possible):
        last = max(possible, key=lambda each: each.first_save, default=None)
        if last not in certain or mark >= last.first_save or mark in self.in_doubt:
            return False
        return mark > last.base or self.saves[mark].step > self.saves[last.base].step

    def check_choice(self, restored, views, possible_anywhere):
        """Promise 2: the furthest good checkpoint that was not abandoned, and of equals the later written."""
        certain, possible = self.known_roll_backs(views)
        if any(view.damaged - {each.folder for each in view.copies} for view in views):
            possible = possible_anywhere  # the place's own record speaks for a manifest that is lost
        good = {each.mark for view in views for each in view.good()}
        assert not good or self.saves[restored].kind == "good", f"promise 2: it took {restored}, and {good} are good"
        if living := [mark for mark in good if self.is_living(mark, possible)]:
            best = max(living, key=self.rank)
            assert self.rank(restored) >= self.rank(best), f"promise 2: it took {restored}, and {best} goes further"
            assert not self.is_abandoned(restored, certain, possible), f"promise 2: it took {restored}, long abandoned"
