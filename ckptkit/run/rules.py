"""Retention rules. They choose among checkpoints and never touch one."""

import heapq
import math
import operator
from collections.abc import Container, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import Any, Literal, TypeVar

from ckptkit.run.records import Checkpoint

Key = TypeVar("Key")


def whole_number(value: Any, what: str, minimum: int) -> int:
    """An int, also from a NumPy or torch scalar. A bool or a float is a mistake."""
    try:
        if isinstance(value, bool) or "bool" in str(getattr(value, "dtype", "")):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {value!r}") from None
    if not minimum <= number < 2**63:
        raise ValueError(f"{what} must be at least {minimum} and below 2**63, not {number}")
    return number


@dataclass(frozen=True)
class Last:
    """Keep the newest `n` checkpoints, and also the newest `n` that are full and free of NaN."""

    n: int
    _: KW_ONLY
    weights_only: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", whole_number(self.n, "Last's n", 1))


@dataclass(frozen=True)
class Every:
    """Keep the first good checkpoint at or after each multiple of `interval`: steps, or a timedelta."""

    interval: int | timedelta
    _: KW_ONLY
    weights_only: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.interval, timedelta):
            object.__setattr__(self, "interval", whole_number(self.interval, "Every's interval", 1))
        elif self.interval <= timedelta(0):
            raise ValueError(f"Every's interval must be positive, not {self.interval!r}")


@dataclass(frozen=True)
class Best:
    """Keep the `n` checkpoints with the lowest ("min") or highest ("max") `metric`. NaN never wins."""

    metric: str
    mode: Literal["min", "max"]
    n: int = 1
    _: KW_ONLY
    weights_only: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str):
            raise TypeError(f"the metric must be given by its name, not {self.metric!r}")
        if self.mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', not {self.mode!r}")
        object.__setattr__(self, "n", whole_number(self.n, "Best's n", 1))


Rule = Last | Every | Best
Rules = tuple[Rule, ...] | None
"""None keeps everything. For a place, no rule at all means that its recorded rules go on."""

DEFAULT_RULE = Last(3)


def as_rules(keep: Rule | Iterable[Rule] | None) -> tuple[Rule, ...] | None:
    if keep is None:
        return None
    rules = tuple(keep) if isinstance(keep, Iterable) else (keep,)
    if not all(isinstance(rule, Rule) for rule in rules):
        raise TypeError(f"keep must be a rule such as Last(3), a list of rules or None, not {keep!r}")
    if not rules:
        raise ValueError("keep has no rule: pass Last(1) to keep only the newest, or None to keep everything")
    return rules


def union(first: Rules, second: Rules) -> Rules:
    """The rules that keep all that either keeps.

    None gives up the first save of a step that is saved again, even the best. So beside a Best rule it is Every(1).
    """
    if first is not None and second is not None:
        return tuple(dict.fromkeys(first + second))
    best = [rule for rule in first or second or () if isinstance(rule, Best)]
    return (Every(1), *best) if best else None


def best_of(checkpoints: Mapping[Key, Checkpoint], rule: Best, abandoned: Container[Key] = ()) -> list[Key]:
    """The winners' keys, best first and the `abandoned` last.

    A tie goes to the lower step, then the full one, then the first given.
    """
    sign, metric = 1 if rule.mode == "min" else -1, rule.metric
    scores = {
        key: (key in abandoned, sign * value, checkpoint.step, checkpoint.weights_only)
        for key, checkpoint in checkpoints.items()
        if not checkpoint.has_nan and not math.isnan(value := checkpoint.metrics.get(metric, math.nan))
    }
    return heapq.nsmallest(rule.n, scores, key=scores.__getitem__)


def describe(rule: Rule) -> str:
    if isinstance(rule, Best):
        text = f"best {rule.metric}"
    else:
        text = f"last {rule.n}" if isinstance(rule, Last) else f"every {rule.interval}"
    return text + " (weights)" * rule.weights_only
