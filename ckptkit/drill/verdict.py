"""What a drill's runs show, and the likely causes of a difference."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from ckptkit.drill import causes, fence
from ckptkit.drill.command import Outcome
from ckptkit.drill.sandbox import Report
from ckptkit.errors import abbreviate
from ckptkit.weights.differences import Comparison

FAR_LESS = 20
"""Two resumes differ far less than they do from the first run if they are so many times closer."""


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
    not_restored: list[str] = field(default_factory=list)
    """After a pass, the variables that the resume lost with no effect on the state."""
    files: dict[str, str] = field(default_factory=dict)
    """The paths that the script has "written" or "removed", in the scratch directory only."""


def of_failure(outcome: Outcome, *, is_resume: bool) -> Verdict:
    report = outcome.report
    lead = (
        "The resume failed"
        if report.is_fault
        else "The resume was cut short"
        if is_resume
        else "The script cannot be drilled"
    )
    headline = f"{lead}: {report.problem}."
    if outcome.denial and fence.is_available():  # the drill itself may be the cause, so nothing is proved
        return Verdict("undecided", headline, output=outcome.output, notes=_of_denial(outcome))
    return Verdict("failed" if report.is_fault else "undecided", headline, output=outcome.output)


def of_equal_ends(first: Report, resumed: Outcome, replaced_models: Sequence[str]) -> Verdict:
    """The verdict when the states agree. `replaced_models` are the files that only the resume wrote after halfway."""
    ends = f"Resumed from step {first.halfway}, the script reached step {first.end} bit for bit"
    # A copy of the weights can be blamed only here, where the weights themselves are equal.
    left_out = causes.left_out(first, resumed.report) + causes.left_out(first, resumed.report, "shadows")
    if left_out := left_out + causes.of_replaced_models(first, resumed.report, replaced_models):
        return _with_facts(
            Verdict("failed", f"{ends}, but something is missing from the state.", left_out), first, resumed
        )
    if first.has_nan:
        headline = f"Both runs end step {first.end} with NaN in their weights or optimizer, which hides any difference."
        return _with_facts(Verdict("undecided", headline), first, resumed)
    checked = "No module, optimizer, scheduler, scaler or copy of the weights was seen to change outside the state."
    result = Verdict("passed", f"{ends}. {checked}")
    lost = causes.lost(first, resumed.report, "tensors") + causes.lost(first, resumed.report, "numbers")
    result.not_restored = [each.name for each in causes.lasting(lost)]
    return _with_facts(result, first, resumed)


def of_different_ends(
    first: Report, resumed: Outcome, apart: Comparison, distance: float, resumes: Comparison
) -> Verdict:
    """The verdict when the resume ended differently.

    `distance` is that of the first run from the nearer resume, and `resumes` compares those two.
    """
    left_out, noise = causes.left_out(first, resumed.report), resumes.distance
    distances = f"The first run lies {distance:.3g} from the resumes, and they lie {noise:.3g} from each other."
    if left_out or not resumes.differences or noise * FAR_LESS < distance:
        evidence = distances if resumes.differences else "Two resumes agree with each other, so this is no noise."
        headline = f"Resumed from step {first.halfway}, the script ends step {first.end} differently. {evidence}"
        result = Verdict("failed", headline, left_out + causes.of_different_ends(first, resumed.report, apart), apart)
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
        if tensors := causes.lost(first, resumed.report, "tensors"):
            advice.insert(0, f"the resume began with other values in {causes.names_of(tensors)} than the first run had")
        result = Verdict("undecided", f"Noise hides the answer: two resumes differ too. {distances}", advice, apart)
    result.figures = {"distance": distance, "distance_between_resumes": noise}
    return _with_facts(result, first, resumed)


def _with_facts(result: Verdict, first: Report, resumed: Outcome) -> Verdict:
    seconds = resumed.report.seconds_to_restore
    result.figures |= {"ranks": first.ranks, "size": first.size, "stall": first.stall, "seconds_to_restore": seconds}
    result.notes = [f"The resume warned: {message}" for message in resumed.warnings] + _of_denial(resumed)
    if not first.steps_after_halfway:
        result.notes.append("No optimizer stepped after halfway, so this shows little. Ask for more --steps.")
    if result.result == "passed":
        result.notes += (
            f"{label} is not in the state, and did not change in these steps. If it steps later on, add it."
            for label in first.outside[0]["idle_schedulers"]
        )
    return result


def _of_denial(outcome: Outcome) -> list[str]:
    if outcome.denial is None or not fence.is_available():
        return []
    return [f"A drill denies the writes of other programs and of native code, which may explain: {outcome.denial}"]
