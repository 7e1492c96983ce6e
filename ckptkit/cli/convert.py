"""`export` and `import`. They alone need torch, and import it only when they run."""

import re
from dataclasses import asdict
from typing import Any

import click

from ckptkit.catalog.records import Committed
from ckptkit.catalog.run import Run, owning_checkpoint
from ckptkit.cli import common, picking
from ckptkit.cli.common import json_option, say, storage_option
from ckptkit.progress import Meter, size_text
from ckptkit.storage import locate, system

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def _parse_size(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    if match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?", text.lower()):
        size = int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
        if size > 0:
            return size
    raise click.BadParameter(f"{text!r} is not a size such as 5GB or 500MiB")


@click.command(short_help="Write weights for sharing, as safetensors.")
@click.argument("source", metavar="SRC")
@click.argument("destination", metavar="DEST")
@click.option("--step", type=click.IntRange(0), help="Of a run; by default its newest good weights.")
@click.option(
    "--best",
    is_flag=False,
    flag_value="",
    metavar="[METRIC[:min|max]]",
    help="The run's best checkpoint; without a metric, by the run's own Best rule.",
)
@click.option("--key", help="The entry of a torch file that holds the weights; a.b for a nested one.")
@click.option("--dtype", type=click.Choice([*_DTYPES.values(), *_DTYPES]), help="Convert floating-point tensors.")
@click.option("--max-shard-size", metavar="SIZE", callback=_parse_size, help="Split into shards with an index.")
@click.option("--force", is_flag=True, help="Replace an earlier export.")
@json_option
@storage_option
def export(
    source: str,
    destination: str,
    step: int | None,
    best: str | None,
    key: str | None,
    dtype: str | None,
    max_shard_size: int | None,
    force: bool,
    as_json: bool,
    storage_options: dict[str, Any],
) -> None:
    """Export the weights of a run, a checkpoint, a torch.save file or a safetensors model, under unwrapped names.

    DEST is a .safetensors file, or a directory that gets model.safetensors. Memory follows the largest tensor.

    \b
    Example:
      ckptkit export runs/gpt release/ --best val_loss:min --dtype bfloat16 --max-shard-size 5GB
    """
    from ckptkit import weights
    from ckptkit.convert import sources
    from ckptkit.convert.export import Export, Exported

    def from_checkpoint(record: Committed) -> tuple[str, Exported]:
        record.require_weights()
        with Meter("Exporting", None) as meter, sources.from_checkpoint(storage, record) as found:
            return record.path, target.write(found, meter)

    system.allow_many_open_files()  # every rank's shards stay open
    storage, path = locate(source, storage_options)
    target = Export(
        *locate(destination, storage_options), _DTYPES.get(dtype or "", dtype), max_shard_size, overwrite=force
    )
    file = weights.plain_weights_in(storage, path) if storage.stat(path).is_dir else path
    if file is None or (owner := owning_checkpoint(storage, file)):
        if key is not None:
            raise ValueError("--key picks an entry of a torch file; a checkpoint knows its own weights")
        path = path if file is None else owner or path
        path, exported = picking.read_chosen(storage, path, from_checkpoint, step=step, best=best, weights=True)
    elif step is not None or best is not None:
        raise ValueError(f"{path} is not a ckptkit run: --step and --best choose among a run's checkpoints")
    else:
        with Meter("Checking", None) as meter:
            files = weights.checked_files(storage, file, meter)
        with Meter("Exporting", None) as meter, sources.from_files(storage, files, key) as found:
            exported = target.write(found, meter)
    if as_json:
        common.print_json({"ok": True, "source": path, **asdict(exported)})
    else:
        where = exported.files[-1] + (f" and {len(exported.files) - 1} shards" if len(exported.files) > 1 else "")
        say(f"Exported {exported.tensors} tensors, {size_text(exported.size)}, from {path} to {where}.")


@click.command("import", short_help="Turn a torch.save file into a run's checkpoint.")
@click.argument("file")
@click.argument("run")
@click.option("--step", type=click.IntRange(0, 2**63 - 1), required=True, help="The last step that it has trained.")
@click.option("--rename", "renames", metavar="OLD=NEW", multiple=True, help="Give an entry its name in your state.")
@click.option("--drop", "drops", metavar="ENTRY", multiple=True, help="Leave an entry out.")
@click.option("--weights", metavar="ENTRY", help="The entry, by its new name, that becomes model.safetensors.")
@click.option("--trust", is_flag=True, help="Run the file's pickle, which can run any code.")
@json_option
@storage_option
def import_file(
    file: str,
    run: str,
    step: int,
    renames: list[str],
    drops: list[str],
    weights: str | None,
    trust: bool,
    as_json: bool,
    storage_options: dict[str, Any],
) -> None:
    """Add a training checkpoint that torch.save wrote to a run, so that `restore` and `steps` go on from it.

    The file's top-level keys become the entries of the state.

    \b
    Example:
      ckptkit import last.pt runs/gpt --step 5000 --rename model_state_dict=model --rename opt=optimizer
    """
    from ckptkit.convert import importing

    if not all("=" in each for each in renames):
        raise click.BadParameter("it must be OLD=NEW", param_hint="--rename")
    target = Run(*locate(run, storage_options))
    state = importing.read_state(*locate(file, storage_options), trust=trust)
    state = importing.rearranged(state, dict(each.split("=", 1) for each in renames), drops)
    with Meter("Importing", None) as meter:
        checkpoint = importing.save_into(target, step, state, weights, meter)
    if as_json:
        common.print_json({"ok": True, **common.checkpoint_as_json(checkpoint), "entries": list(state)})
    else:
        say(f"Imported step {step} as {checkpoint.path}. Restore it into a state with: {', '.join(state)}.")
