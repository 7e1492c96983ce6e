"""Single files: telling what each is by its contents, and checking it."""

import re
from contextlib import suppress
from dataclasses import replace

from ckptkit.audit.report import Item, Kind, combined
from ckptkit.audit.scope import Scope
from ckptkit.audit.torch_files import check_torch_file, is_safetensors, is_zip, read_pickle, what_else
from ckptkit.catalog import backups
from ckptkit.errors import DamageError, FormatError, Problem, abbreviate
from ckptkit.formats import pickles, safetensors, torch_legacy, torch_zip, weight_index
from ckptkit.storage import Reader
from ckptkit.storage.base import read_bytes

_CHECKPOINT_NAME = re.compile(
    r".*\.(pt|pth|ckpt|safetensors)(\.tar)?"
    r"|(pytorch_model.*|diffusion_pytorch_model.*|adapter_model|optimizer|scheduler|training_args)\.bin"
    r"|.*\.(safetensors|bin)\.index\.json",
    re.IGNORECASE,
)
_LIGHTNING_KEY = b"pytorch-lightning_version"
_MISSING_SHARD = "this shard is missing: copy or download it again"


def kind_of(reader: Reader, name: str) -> Kind | None:
    """None for an unrelated file, and "unknown" for one that only has a checkpoint's name."""
    opening = read_bytes(reader, 0, 4096)
    if (is_zip(reader) and torch_zip.is_torchs(reader)) or torch_legacy.starts_with_magic(opening):
        return "lightning" if _LIGHTNING_KEY in opening else "torch"
    if is_safetensors(reader):
        return "safetensors"
    if weight_index.is_index(opening):
        return "sharded"
    return "unknown" if _CHECKPOINT_NAME.fullmatch(name) else None


def verify_file(scope: Scope, path: str, shown_as: str, *, expected: bool) -> tuple[Item | None, set[str]]:
    """Its item, and the shards that it covers if it is an index. An unrelated file has none unless it is `expected`."""
    kind: Kind = "unknown"
    name = scope.storage.split(path)[1]
    try:
        with scope.storage.open(path, once=not scope.storage.is_remote) as reader:
            if (found := kind_of(reader, name)) is None and not expected:
                return None, set()
            kind = found or kind
            if kind == "sharded" or name.endswith(weight_index.SUFFIX):
                weight_map = _read_index(reader, shown_as)
                return _verify_shards(scope, path, shown_as, weight_map), set(weight_map.values())
            why_unchecked = check_torch_file(reader, shown_as, quick=scope.quick, meter=scope.meter)
            item = Item(path, "unchecked" if why_unchecked else "ok", note=why_unchecked or "", kind=kind)
            return _with_lightning_facts(item, reader) if kind == "lightning" else item, set()
    except DamageError as damage:
        return Item(path, "damaged", problems=damage.problems, kind=kind), set()
    except OSError as error:
        if not expected and not _CHECKPOINT_NAME.fullmatch(name):
            return None, set()
        if not isinstance(error, FileNotFoundError):
            return Item(path, "unreadable", note=str(error), kind=kind), set()
        if name in scope.storage.names(scope.storage.split(path)[0]):
            return Item(path, "damaged", problems=(Problem(shown_as, "it links to nothing"),), kind=kind), set()
        return None, set()  # rotated away since it was listed


def with_backups(scope: Scope, item: Item) -> list[Item]:
    """Follow `ckptkit.load`: backups matter only when the file itself is damaged. Oldest first."""
    storage, items = scope.storage, [item]
    for backup in backups.newest_first(storage, storage.resolve(item.path)) if item.status == "damaged" else ():
        items[:0] = filter(None, [verify_file(scope, backup, storage.split(backup)[1], expected=True)[0]])
        if items[0].is_sound:
            break
    return items


def missing_shards(names: list[str]) -> list[Problem]:
    """By their names alone, as where the index is missing too."""
    series = {
        (each["stem"], each["count"], each["suffix"]) for each in map(weight_index.SHARD.fullmatch, names) if each
    }
    problems = []
    for stem, count, suffix in sorted(series):
        first = 0 if f"{stem}-00000-of-{count}{suffix}" in names else 1
        expected = {f"{stem}-{number:05d}-of-{count}{suffix}" for number in range(first, first + int(count))}
        if _CHECKPOINT_NAME.fullmatch(f"{stem}{suffix}"):
            problems += [Problem(name, _MISSING_SHARD) for name in sorted(expected.difference(names))]
    return problems


def _read_index(reader: Reader, name: str) -> dict[str, str]:
    try:
        return weight_index.read(reader)
    except FormatError as error:
        is_json = read_bytes(reader, 0, 512).lstrip().startswith(b"{")
        raise DamageError(Problem(name, str(error) if is_json else what_else(reader))) from None


def _verify_shards(scope: Scope, path: str, shown_as: str, weight_map: dict[str, str]) -> Item:
    directory, prefix = scope.storage.split(path)[0], shown_as[: shown_as.rfind("/") + 1]
    tensors_of: dict[str, set[str]] = {}
    for tensor, shard in weight_map.items():
        tensors_of.setdefault(shard, set()).add(tensor)
    parts, problems = [], []
    for shard, tensors in sorted(tensors_of.items()):
        part = verify_file(scope, scope.below(directory, shard), prefix + shard, expected=True)[0]
        if part is None:
            problems.append(Problem(prefix + shard, _MISSING_SHARD))
            continue
        parts.append(part)
        if part.is_sound and part.kind == "safetensors":
            with scope.storage.open(part.path) as reader:
                absent = sorted(tensors - {span.name for span in safetensors.read_header(reader).spans})
            if absent:
                message = f"it lacks {abbreviate(absent, 3)}, so it is from another save than the index"
                problems.append(Problem(prefix + shard, message, tuple(absent)))
    return combined(path, "sharded", parts, problems)


def _with_lightning_facts(item: Item, reader: Reader) -> Item:
    with suppress(FormatError):
        entries = pickles.contents(read_pickle(reader))
        step, is_full = entries.get("global_step"), "optimizer_states" in entries
        note = item.note if is_full else "weights only"
        return replace(item, step=step if type(step) is int else None, can_resume=is_full, note=note)
    return item
