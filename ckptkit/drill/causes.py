"""What the script did not get back in a resume, and which of it most likely made the ends differ."""

from collections.abc import Sequence
from dataclasses import dataclass

from ckptkit.drill.sandbox import Report
from ckptkit.errors import abbreviate
from ckptkit.weights.diff_leaves import GENERATORS
from ckptkit.weights.differences import Comparison

_CHANGED_SETTINGS = ("lr", "momentum", "betas", "weight_decay")
_NAMES_SHOWN = 4


@dataclass(frozen=True)
class Lost:
    """A variable with another value at the start of the resume than the first run had at halfway.

    One that the resume had not yet set is not lost: the step must set it before it can read it.
    """

    name: str
    was: str
    came_back_as: str
    has_trained: bool
    """Whether it changed between the first run's start and halfway."""
    is_equal_at_the_end: bool
    has_rested: bool
    """Whether the first run left it alone after halfway."""

    def __str__(self) -> str:
        return f"`{self.name}` was {self.was} at halfway, and {self.came_back_as} in the resume"


def lost(first: Report, resumed: Report, kind: str) -> list[Lost]:
    """The "numbers" or the "tensors" that were lost on any rank."""
    found: dict[str, Lost] = {}
    for ours, theirs in zip(first.outside, resumed.outside, strict=False):
        start, halfway, end = (ours["readings"][moment][kind] for moment in ("start", "halfway", "end"))
        restored, other_end = (theirs["readings"][moment][kind] for moment in ("halfway", "end"))
        for name, was in halfway.items():
            if restored.get(name, was) != was:
                is_equal, has_rested = end.get(name) == other_end.get(name), end.get(name) == was
                found.setdefault(name, Lost(name, was, restored[name], start.get(name) != was, is_equal, has_rested))
    return list(found.values())


def lasting(variables: Sequence[Lost]) -> list[Lost]:
    """Those that training changed, and that the resume never caught up with."""
    return [each for each in variables if each.has_trained and not each.is_equal_at_the_end]


def names_of(variables: Sequence[Lost]) -> str:
    return abbreviate([f"`{each.name}`" for each in variables], 2 * _NAMES_SHOWN)


def values_of(numbers: Sequence[Lost]) -> str:
    return abbreviate(numbers, _NAMES_SHOWN, "; ")


def left_out(first: Report, resumed: Report, kind: str = "objects") -> list[str]:
    """The objects that changed in the first run, and that the resume did not bring back."""
    labels: dict[str, None] = {}
    for ours, theirs in zip(first.outside, resumed.outside, strict=False):
        in_resume = {pair for _, digests, _ in theirs[kind] for pair in digests.items()}
        for label, digests, is_held in ours[kind]:
            # If an object first changes after halfway, the resume has it right by luck.
            was_tested = len({digest for moment, digest in digests.items() if moment != "end"}) > 1
            is_brought_back = not in_resume.isdisjoint(digests.items()) and (was_tested or is_held)
            if len(set(digests.values())) > 1 and not is_brought_back:
                labels[label] = None
    return [f"{label} changed while training and is not in the state: add it" for label in labels]


def of_replaced_models(first: Report, resumed: Report, files: Sequence[str]) -> list[str]:
    """The cause, if the resume replaced saved models that the first run kept, and lost a number such as a best loss."""
    if not files or not (records := [each for each in lasting(lost(first, resumed, "numbers")) if each.has_rested]):
        return []
    return [f"{values_of(records)}. The resume then wrote {abbreviate(files)}, and the first run did not: add it"]


def of_different_ends(first: Report, resumed: Report, apart: Comparison) -> list[str]:
    """The likely causes, by the strength of their evidence.

    First comes what was seen to differ and is known to steer training, then what differs but may only feed a log,
    and last what nothing was seen of.
    """
    ours, tensors = first.outside[0], lost(first, resumed, "tensors")
    causes = []
    if any("param_groups" in each.keys and set(each.keys) & set(_CHANGED_SETTINGS) for each in apart.differences):
        causes.append(
            "the learning rate or another setting differs: a scheduler is left out, or a warm-up starts again"
        )
    # Equal at the end though the weights are not, so they are not made from the weights: they are data.
    if fetched := [each for each in tensors if each.is_equal_at_the_end]:
        causes.append(
            f"the resume began with other values in {names_of(fetched)} than the first run had at halfway, and later "
            "ones agree, as with a batch that is fetched ahead: fetch it at the start of the step that uses it"
        )
    if generators := _generators_that_differ(first, resumed):
        causes.append(f"a generator is not in the state: add {abbreviate(generators)}")
    loaders = abbreviate([f"`{name}`" for name in ours["loaders"]])
    if loaders and not ours["saves_a_loader"]:
        causes.append(f"the data starts again: put {loaders} into the state, as a ckptkit.ResumableLoader")
    if held := [each for each in tensors if not each.is_equal_at_the_end]:
        causes.append(
            f"the resume began with other values in {names_of(held)} than the first run had at halfway: put what the "
            "steps read into the state, and fetch no batch ahead"
        )
    if apart.by_entry().get(GENERATORS):
        causes.append(
            "the random numbers differ: code between the restore and the first step, such as iter(loader), draws or "
            "seeds them"
        )
    if numbers := [each for each in lost(first, resumed, "numbers") if each.has_trained]:
        numbers.sort(key=lambda each: each.is_equal_at_the_end)
        causes.append(f"a number is not in the state, which matters unless only a log reads it: {values_of(numbers)}")
    if loaders and ours["saves_a_loader"]:
        causes.append(f"if the steps train on {loaders} too, put that into the state, as a ckptkit.ResumableLoader")
    if first.ranks > 2:
        causes.append(
            "on three or more ranks, DDP rounds its first step differently: run one backward pass before steps()"
        )
    return [*causes, "something that the drill cannot see, such as an iterator, is not in the state"]


def _generators_that_differ(first: Report, resumed: Report) -> list[str]:
    names = (
        name
        for ours, theirs in zip(first.outside, resumed.outside, strict=False)
        for name, digest in ours["generators"].items()
        if theirs["generators"].get(name, digest) != digest
    )
    return [f"`{name}`" for name in dict.fromkeys(names)]
