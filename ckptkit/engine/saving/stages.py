"""Finding the tensors that rank 0 lacks and several other ranks have alike, as the replicas of a pipeline's stage do.

Only their checksums tell them from experts that merely have the same names, so they cost a round before the plan.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ckptkit.engine.saving.assignment import Outline
from ckptkit.ranks import message


@message
@dataclass
class ChecksumsWanted:
    """Rank 0's answer in place of an assignment, if it needs these tensors' checksums first."""

    names: list[str]


def questions(outlines: Sequence[Outline]) -> list[ChecksumsWanted]:
    """What to ask each rank. The list is empty if no two ranks have a tensor in common that rank 0 lacks."""
    first, kinds = outlines[0], {id(each.fingerprints): each for each in outlines}
    ranks_of_kind = Counter(id(each.fingerprints) for each in outlines)
    holders: dict[str, int] = {}
    otherwise = set(first.fingerprints).union(*{id(each.per_rank): each.per_rank for each in outlines}.values())
    for key, outline in kinds.items():
        otherwise.update(outline.fingerprints.keys() - (replicated := outline.replicated()))
        for name in replicated:
            holders[name] = holders.get(name, 0) + ranks_of_kind[key]
    if not (wanted := {name for name, count in holders.items() if count > 1} - otherwise):
        return []
    asked = {
        key: ChecksumsWanted([name for name in each.fingerprints if name in wanted]) for key, each in kinds.items()
    }
    return [asked[id(each.fingerprints)] for each in outlines]


def alike(outlines: Sequence[Outline], answers: Sequence[Mapping[str, str]]) -> dict[tuple[int, ...], list[str]]:
    """By the ranks that have them, the tensors of which all holders have the same shape, dtype and bytes."""
    holders: dict[str, list[int]] = {}
    versions: dict[str, set[tuple[str, str]]] = {}
    for rank, checksums in enumerate(answers):
        for name, checksum in checksums.items():
            holders.setdefault(name, []).append(rank)
            versions.setdefault(name, set()).add((outlines[rank].fingerprints[name], checksum))
    stages: dict[tuple[int, ...], list[str]] = {}
    for name, ranks in holders.items():
        if len(versions[name]) == 1:
            stages.setdefault(tuple(ranks), []).append(name)
    return stages
