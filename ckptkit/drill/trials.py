"""`ckptkit drill`, outside the script: it runs the command two or three times, and compares where each run ends."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from os import link
from pathlib import Path

from ckptkit.drill import sandbox, verdict
from ckptkit.drill.bookkeeping import without_bookkeeping
from ckptkit.drill.command import Outcome, run_command
from ckptkit.drill.sandbox import Orders, Report
from ckptkit.drill.stage import Stage, new_stage
from ckptkit.drill.verdict import Verdict
from ckptkit.run import names
from ckptkit.run.records import Committed, inspect
from ckptkit.storage import locate
from ckptkit.storage.progress import Meter
from ckptkit.weights.diff_leaves import flatten_checkpoint
from ckptkit.weights.differences import Comparison, compare


def run_drill(command: Sequence[str], steps: int, timeout: float, tell: Callable[[str], None]) -> Verdict:
    """Drill a command, in a scratch directory that goes afterwards. `tell` gets a line before each run."""
    with new_stage() as stage:
        files: dict[str, str] = {}

        def run(name: str, orders: Orders) -> Outcome:
            outcome = run_command(command, stage, stage.folder(name), orders, timeout)
            files.update(stage.changes())
            return outcome

        result = _drill(run, stage, steps, tell)
        result.files = files
        return result


def _drill(run: Callable[[str, Orders], Outcome], stage: Stage, steps: int, tell: Callable[[str], None]) -> Verdict:
    def resume(name: str) -> Outcome:
        _copy_up_to(first.halfway, stage.folder("first") / sandbox.RUNS, stage.folder(name) / sandbox.RUNS)
        stage.go_back_to(at_halfway)
        return run(name, Orders(steps, first.halfway, first.end))

    tell(f"Training {steps} steps, with a save halfway and at the end...")
    outcome = run("first", Orders(steps))
    if (first := outcome.report).problem:
        return verdict.of_failure(outcome, is_resume=False)
    at_halfway = sandbox.files_at_halfway(stage.folder("first"))
    saved_again = stage.models_saved_since(at_halfway)
    tell(f"Resuming from step {first.halfway} in a new process, to train to step {first.end}...")
    if (resumed := resume("second")).report.problem:
        return verdict.of_failure(resumed, is_resume=True)
    if not (apart := _compare(first, resumed.report)).differences:
        return verdict.of_equal_ends(first, resumed, sorted(stage.models_saved_since(at_halfway) - saved_again))
    tell("The ends differ. Resuming once more, to tell a fault from noise...")
    if (again := resume("third")).report.problem:
        return verdict.of_failure(again, is_resume=True)
    between_resumes = _compare(resumed.report, again.report)
    least = (
        min(apart.distance, _compare(first, again.report).distance) if between_resumes.differences else apart.distance
    )
    return verdict.of_different_ends(first, resumed, apart, least, between_resumes)


def _copy_up_to(step: int, runs: Path, destination: Path) -> None:
    """Give a resume the scratch directories as they were after this step."""

    def later(directory: str, listing: list[str]) -> list[str]:
        return [
            name for name in listing if name == names.LOCK or ((slot := names.parse_slot(name)) and slot.step > step)
        ]

    def link_or_copy(source: str, target: str) -> None:
        try:
            link(source, target)
        except OSError:
            shutil.copyfile(source, target)

    shutil.copytree(runs, destination, ignore=later, copy_function=link_or_copy)


def _compare(*reports: Report) -> Comparison:
    with ExitStack() as opened:
        records = (inspect(*locate(each.end_path)) for each in reports)
        a, b = (flatten_checkpoint(each, opened) for each in records if isinstance(each, Committed))
        return compare(without_bookkeeping(a), without_bookkeeping(b), Meter())
