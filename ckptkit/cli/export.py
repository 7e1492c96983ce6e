"""The `export` command. It needs torch, and imports it only when it runs."""

import re
from dataclasses import asdict
from functools import partial
from typing import Any

import click

from ckptkit.cli import common, picking
from ckptkit.cli.common import best_option, json_option, say, storage_option
from ckptkit.cli.export_sources import sources_at
from ckptkit.cli.picking import picker_for
from ckptkit.errors import abbreviate, warn
from ckptkit.readers.bundles import Bundle, Bundler
from ckptkit.readers.ownership import with_its_checkpoint
from ckptkit.readers.scope import Scope
from ckptkit.readers.tools.interface import Wanted
from ckptkit.run.directory import Run
from ckptkit.run.formats import weight_index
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
@click.option("--average", metavar="N", type=click.IntRange(1), help="The mean of a run's newest N, or its N best.")
@click.option("--key", help="The entry that holds the weights, such as ema, or a.b if nested; or an adapter's name.")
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
    average: int | None,
    key: str | None,
    dtype: str | None,
    max_shard_size: int | None,
    force: bool,
    as_json: bool,
    storage_options: dict[str, Any],
) -> None:
    """Export the weights of a run, a checkpoint, or another tool's file or folder, under unwrapped names.

    DEST is a .safetensors file, or a directory that gets model.safetensors and the checkpoint's extras.
    Of Trainer's run or folder it gets what from_pretrained needs. Memory follows the largest tensor.

    \b
    Example:
      ckptkit export runs/gpt release/ --best val_loss:min --dtype bfloat16 --max-shard-size 5GB
    """
    system.allow_many_open_files()  # every rank's shards stay open
    storage, path = locate(source, storage_options)
    if step is None and storage.stat(path).is_dir:
        picking.refuse_if_elsewhere(Run(storage, path), best, common.same_command)
    target_storage, target_path = locate(destination, storage_options)
    whole = not target_path.endswith(".safetensors")
    with Meter("Exporting", None) as meter, Scope(storage, meter=meter).session(loading=True) as session:
        place, wanted = with_its_checkpoint(session.place(path)), Wanted(weights=True, key=key)
        sources, bundler = sources_at(place, step, best, key, average), None
        if sources is None:
            bundler = Bundler(place, wanted._replace(picker=picker_for(step, best)), whole=whole)
        elif sources.named:
            bundler = Bundler(session.place(sources.candidates[0].path), wanted, whole=whole)
        if bundler:
            bundler.check_limits()

        from ckptkit.weights.export_several import export_first_good
        from ckptkit.weights.exporting import Export

        def open_bundle(path: str) -> Bundle:
            return Bundler(session.place(path), wanted, whole=whole).read(lambda bundle: bundle)

        target = Export(target_storage, target_path, _DTYPES.get(dtype or "", dtype), max_shard_size, overwrite=force)
        write = partial(target.write, meter=meter)
        if bundler:
            exported = bundler.read(lambda bundle: write([bundle]))
        else:
            assert sources is not None
            exported = export_first_good(path, sources.candidates, average or 1, open_bundle, write)
        if sources and sources.named and (fault := sources.candidates[0].fault()):
            warn(f"{exported.sources[0]} {fault}")
    if as_json:
        common.print_json({"ok": True, "source": exported.sources[0], **asdict(exported)})
        return
    origin = "the mean of " * (len(exported.sources) > 1) + abbreviate(exported.sources)
    are_shards = exported.files[-1].endswith(weight_index.SUFFIX)
    where = f"{exported.files[-1]} and {len(exported.files) - 1} shards" if are_shards else abbreviate(exported.files)
    say(f"Exported {exported.tensors} tensors, {size_text(exported.size)}, from {origin} to {where}.")
    if exported.extras:
        say(f"Beside them lie the checkpoint's extras: {abbreviate(exported.extras)}.")
