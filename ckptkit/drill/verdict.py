"""What a drill's runs show, and the likely causes of a difference."""

from dataclasses import dataclass, field
from typing import Literal

from ckptkit.compare.differences import Comparison
from ckptkit.compare.leaves import GENERATORS
from ckptkit.drill.command import Outcome
from ckptkit.errors import abbreviate
from ckptkit.sandbox import Report

FAR_LESS = 20
"""Two resumes differ far less than they do from the first run if they are so many times closer."""

_CHANGED_SETTINGS = ("lr", "momentum", "betas", "weight_decay")


@dataclass
class Verdict:
    result: Literal["passed", "failed", "undecided"]
    headline: str
    causes: list[str] = field(default_factory=list)
    """The most likely first."""
    comparison: Comparison | None = None
    """Of the first run's end, as A, with the resumed run's, as B."""
    output: str = ""
    notes: list[str] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)
    new_files: list[str] = field(default_factory=list)


def of_failure(outcome: Outcome, *, is_resume: bool) -> Verdict:
    report = outcome.report
    lead = (
        "The resume failed"
        if report.is_fault
        else "The resume was cut short"
        if is_resume
        else "The script cannot be drilled"
    )
    return Verdict("failed" if report.is_fault else "undecided", f"{lead}: {report.problem}.", output=outcome.output)


def of_equal_ends(first: Report, resumed: Outcome) -> Verdict:
    ends = f"Resumed from step {first.halfway}, the script reached step {first.end} bit for bit"
    # A copy of the weights can be blamed only here, where the weights themselves are equal.
    if left_out := _left_out(first, resumed.report) + _left_out(first, resumed.report, "shadows"):
        return _with_facts(
            Verdict("failed", f"{ends}, but something is missing from the state.", left_out), first, resumed
        )
    if first.has_nan:
        headline = f"Both runs end step {first.end} with NaN in their weights or optimizer, which hides any difference."
        return _with_facts(Verdict("undecided", headline), first, resumed)
    return _with_facts(Verdict("passed", f"{ends}, and nothing was left out."), first, resumed)


def of_different_ends(
    first: Report, resumed: Outcome, apart: Comparison, distance: float, resumes: Comparison
) -> Verdict:
    """The verdict when the resume ended differently.

    `distance` is that of the first run from the nearer resume, and `resumes` compares those two.
    """
    left_out, noise = _left_out(first, resumed.report), resumes.distance
    distances = f"The first run lies {distance:.3g} from the resumes, and they lie {noise:.3g} from each other."
    if left_out or not resumes.differences or noise * FAR_LESS < distance:
        evidence = distances if resumes.differences else "Two resumes agree with each other, so this is no noise."
        headline = f"Resumed from step {first.halfway}, the script ends step {first.end} differently. {evidence}"
        result = Verdict("failed", headline, left_out + _suspects(first, resumed.report, apart), apart)
    elif not (distance or noise):
        entries = abbreviate([entry for entry, found in apart.by_entry().items() if found])
        headline = f"The weights come out the same, but no two runs agree on: {entries}."
        advice = ["a clock's reading, or another value that is new in each run: if nothing depends on it, use info="]
        result = Verdict("undecided", headline, advice, apart)
    else:
        advice = [
            "nondeterministic kernels: call torch.use_deterministic_algorithms(True) for the drill",
            "random numbers from a generator that has no seed and is not in the state",
            "a clock's reading in the state",
        ]
        result = Verdict("undecided", f"Noise hides the answer: two resumes differ too. {distances}", advice, apart)
    result.figures = {"distance": distance, "distance_between_resumes": noise}
    return _with_facts(result, first, resumed)


def _with_facts(result: Verdict, first: Report, resumed: Outcome) -> Verdict:
    seconds = resumed.report.seconds_to_restore
    result.figures |= {"ranks": first.ranks, "size": first.size, "stall": first.stall, "seconds_to_restore": seconds}
    result.notes = [f"The resume warned: {message}" for message in resumed.warnings]
    if not first.steps_after_halfway:
        result.notes.append("No optimizer stepped after halfway, so this shows little. Ask for more --steps.")
    if result.result == "passed":
        result.notes += (
            f"{label} is not in the state, and did not change in these steps. If it steps later on, add it."
            for label in first.outside[0]["idle_schedulers"]
        )
    return result


def _left_out(first: Report, resumed: Report, kind: str = "objects") -> list[str]:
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


def _suspects(first: Report, resumed: Report, apart: Comparison) -> list[str]:
    ours, theirs = first.outside[0], resumed.outside[0]
    differing = [entry for entry, found in apart.by_entry().items() if found]

    def changed(kind: str) -> list[str]:
        return [name for name, value in ours[kind].items() if theirs[kind].get(name, value) != value]

    causes = []
    if any("param_groups" in each.keys and set(each.keys) & set(_CHANGED_SETTINGS) for each in apart.differences):
        causes.append(
            "the learning rate or another setting differs: a scheduler is left out, or a warm-up starts again"
        )
    if loaders := [f"`{name}`" for name in ours["loaders"]]:
        causes.append(f"the data starts again: put {abbreviate(loaders)} into the state, as a ckptkit.ResumableLoader")
    if generators := [f"`{name}`" for name in changed("generators")]:
        causes.append(f"a generator is not in the state: add {abbreviate(generators)}")
    if counters := [
        f"`{name}` is {ours['counters'][name]} and then {theirs['counters'][name]}" for name in changed("counters")
    ]:
        causes.append(f"a counter lives in a variable, not in the state ({abbreviate(counters, 4)})")
    if first.ranks > 2:
        causes.append(
            "on three or more ranks, DDP rounds its first step differently: run one backward pass before steps()"
        )
    if GENERATORS in differing:
        causes.append(
            "code between the restore and the first step, such as iter(loader), draws random numbers or seeds them"
        )
    return [
        *causes,
        "something else that the steps depend on, such as an iterator or a plain tensor, is not in the state",
    ]
