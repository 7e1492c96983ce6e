"""The `export` command. It needs torch, and imports it only when it runs."""

import re
from dataclasses import asdict
from typing import Any

import click

from ckptkit.cli import common, picking
from ckptkit.cli.common import best_option, json_option, say, storage_option
from ckptkit.cli.picking import picker_for
from ckptkit.errors import abbreviate
from ckptkit.readers import opening
from ckptkit.readers.ownership import with_its_checkpoint
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools.interface import Format, Wanted
from ckptkit.run.directory import Run
from ckptkit.storage import locate, system
from ckptkit.storage.progress import Meter, size_text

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
@best_option
@click.option("--key", help="The entry that holds the weights, such as ema; a.b for a nested one.")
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
    """Export the weights of a run, a checkpoint, or another tool's file or folder, under unwrapped names.

    DEST is a .safetensors file, or a directory that gets model.safetensors and the checkpoint's extras.
    Memory follows the largest tensor.

    \b
    Example:
      ckptkit export runs/gpt release/ --best val_loss:min --dtype bfloat16 --max-shard-size 5GB
    """
    system.allow_many_open_files()  # every rank's shards stay open
    storage, path = locate(source, storage_options)
    if step is None and storage.stat(path).is_dir:
        picking.refuse_if_elsewhere(Run(storage, path), best, common.same_command)
    with Meter("Exporting", None) as meter, Scope(storage, meter=meter).session(loading=True) as session:
        wanted = Wanted(weights=True, key=key, picker=picker_for(step, best))
        selection = opening.select(with_its_checkpoint(session.place(path)), wanted)
        selection.check_limits()

        from ckptkit.weights.exporting import Export, Exported

        def write(found: Format) -> tuple[str, Exported]:
            weights = found.open_weights(selection.wanted.key)
            return weights.checkpoint.path if weights.checkpoint else path, target.write(weights, meter)

        new_dtype = _DTYPES.get(dtype or "", dtype)
        target = Export(*locate(destination, storage_options), new_dtype, max_shard_size, overwrite=force)
        path, exported = selection.read(write)
    if as_json:
        common.print_json({"ok": True, "source": path, **asdict(exported)})
    else:
        where = exported.files[-1] + (f" and {len(exported.files) - 1} shards" if len(exported.files) > 1 else "")
        say(f"Exported {exported.tensors} tensors, {size_text(exported.size)}, from {path} to {where}.")
        if exported.extras:
            say(f"Beside them lie the checkpoint's extras: {abbreviate(exported.extras)}.")
