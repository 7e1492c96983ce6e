"""The `import` command. It needs torch, and imports it only when it runs."""

from typing import Any

import click

from ckptkit.cli import common
from ckptkit.cli.common import json_option, say, storage_option
from ckptkit.readers import opening
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools.file_names import EpochAndStep, position_in
from ckptkit.readers.tools.interface import Format, Wanted
from ckptkit.run.directory import Run
from ckptkit.run.records import Checkpoint
from ckptkit.storage import locate
from ckptkit.storage.progress import Meter


@click.command("import", short_help="Turn another tool's checkpoint into a run's.")
@click.argument("file")
@click.argument("run")
@click.option(
    "--step",
    type=click.IntRange(0, 2**63 - 1),
    help="The last step that it has trained; by default the one it records.",
)
@click.option("--rename", "renames", metavar="OLD=NEW", multiple=True, help="Give an entry its name in your state.")
@click.option("--drop", "drops", metavar="ENTRY", multiple=True, help="Leave an entry out.")
@click.option("--weights", metavar="ENTRY", help="The entry, by its new name, that becomes model.safetensors.")
@click.option("--trust", is_flag=True, help="Run the file's pickle, which can run any code.")
@json_option
@storage_option
def import_(
    file: str,
    run: str,
    step: int | None,
    renames: list[str],
    drops: list[str],
    weights: str | None,
    trust: bool,
    as_json: bool,
    storage_options: dict[str, Any],
) -> None:
    """Add another tool's training checkpoint to a run, so that `restore` and `steps` go on from it.

    FILE is a torch.save file, or a folder of torch.distributed.checkpoint, Trainer or Accelerate. Its top-level keys
    become the entries of the state.

    \b
    Example:
      ckptkit import last.pt runs/gpt --step 5000 --rename model_state_dict=model --rename opt=optimizer
    """

    def save(found: Format) -> tuple[Checkpoint, list[str]]:
        from ckptkit.weights import importing
        from ckptkit.weights.import_state import ForeignState

        source = ForeignState(found, trust=trust)
        entries = importing.rearranged(source.entries, dict(each.split("=", 1) for each in renames), drops)
        last_step = _recorded_step(path, place.name, source.position) if step is None else step
        return importing.save_into(target, last_step, source.build(entries), weights, meter, source.bind), [*entries]

    if not all("=" in each for each in renames):
        raise click.BadParameter("it must be OLD=NEW", param_hint="--rename")
    target = Run(*locate(run, storage_options))
    storage, path = locate(file, storage_options)
    with Meter("Importing", None) as meter, Scope(storage, meter=meter).session(loading=True) as session:
        place = session.place(path)
        selection = opening.select(place, Wanted())
        if selection.found.kind == "ckptkit":
            raise ValueError(f"{path} is ckptkit's own already, and needs no import")
        selection.check_limits()
        checkpoint, names = selection.read(save, or_backup=True)
    if as_json:
        common.print_json({"ok": True, **common.checkpoint_as_json(checkpoint), "entries": names})
    else:
        say(f"Imported step {checkpoint.step} as {checkpoint.path}. Restore it into a state with: {', '.join(names)}.")


def _recorded_step(path: str, name: str, inside: EpochAndStep) -> int:
    """The step in the contents, or else in the name. A step that a name gives beside an epoch may count within it."""
    if inside.step is not None:
        return inside.step
    if (named := position_in(name)).step is not None and named.epoch is None:
        return named.step
    only_epoch = "" if inside.epoch is None else f", only epoch {inside.epoch}"
    raise ValueError(f"{path} records no step{only_epoch}: pass --step with the last step that it has trained")
