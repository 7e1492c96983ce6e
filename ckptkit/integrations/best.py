"""Best rules under a framework, whose evaluations need not fall on its saves."""

import math
from collections.abc import Iterable, Mapping

from ckptkit.errors import abbreviate
from ckptkit.run.directory import Run
from ckptkit.run.followers import has_had_follower
from ckptkit.run.rules import Best


class BestWatch:
    """The scores of the saved checkpoints, by which it tells whether a step would be kept if it were saved."""

    def __init__(self, rules: Iterable[Best], saved: Iterable[Mapping[str, float]]) -> None:
        self._scores: dict[Best, list[float]] = {rule: [] for rule in rules}
        self._seen: set[str] = set()
        self._has_evaluated = False
        for metrics in saved:
            self.note_saved(metrics)

    def has_news(self, metrics: Mapping[str, float], *, has_evaluated: bool) -> bool:
        """Whether a step's metrics matter to a rule. It is the same on all ranks."""
        self._seen.update(metrics)
        return any(has_evaluated or rule.metric in metrics for rule in self._scores)

    def require_metrics(self, metrics: Mapping[str, float], run: Run) -> None:
        """At the first evaluation: raise if a rule goes by a metric that nobody gives."""
        is_first, self._has_evaluated = not self._has_evaluated, True
        known = sorted({*self._seen, *metrics})
        unknown = [rule.metric for rule in self._scores if rule.metric not in known]
        if is_first and unknown and not has_had_follower(run):
            raise ValueError(
                f"Best({unknown[0]!r}) would keep nothing, since no metric has that name. "
                f"The metrics are: {abbreviate(known, 30)}. If a follower is to give it, start that one first"
            )

    def would_keep(self, metrics: Mapping[str, float]) -> bool:
        return any(
            len(scores) < rule.n or score < scores[-1]
            for rule, scores in self._scores.items()
            if not math.isnan(score := _score(rule, metrics))
        )

    def note_saved(self, metrics: Mapping[str, float]) -> None:
        self._seen.update(metrics)
        for rule, scores in self._scores.items():
            if not math.isnan(score := _score(rule, metrics)):
                scores[:] = sorted([*scores, score])[: rule.n]


def _score(rule: Best, metrics: Mapping[str, float]) -> float:
    """The lower the better."""
    return metrics.get(rule.metric, math.nan) * (1 if rule.mode == "min" else -1)
