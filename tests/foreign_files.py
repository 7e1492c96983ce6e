"""Files in other tools' formats for the tests, where no library that still writes them is at hand."""

import io
import json
import pickle
import struct
import tarfile
import zipfile

import torch
from safetensors.torch import save_file

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
WEB_PAGE = b"\n<!DOCTYPE html><title>403</title>"


def save_as_tar(value, path):
    """Write the format of torch 0.1, which today's torch.load still reads."""
    tensors = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, obj):
            return tensors.setdefault(str(id(obj)), obj) is obj and str(id(obj)) if torch.is_tensor(obj) else None

    Pickler(pickled := io.BytesIO(), 2).dump(value)
    storages = described = pickle.dumps(len(tensors), 2)
    for number, (key, tensor) in enumerate(tensors.items()):
        raw = bytes(tensor.untyped_storage())
        storage_class = getattr(torch, tensor.type().removeprefix("torch.").replace("Tensor", "Storage"))
        storages += (
            pickle.dumps((number, "cpu", storage_class), 2) + struct.pack("<q", len(raw) // tensor.itemsize) + raw
        )
        layout = (tensor.dim(), *tensor.shape, *tensor.stride(), tensor.storage_offset())
        described += pickle.dumps((int(key), number, None), 2) + struct.pack(f"<{len(layout)}q", *layout)
    members = {"sys_info": pickle.dumps({}, 2), "pickle": pickled.getvalue(), "tensors": described}
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in (members | {"storages": storages + pickle.dumps([], 2)}).items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 1.5
            archive.addfile(member, io.BytesIO(data))


def save_as_legacy(value, path, **options):
    torch.save(value, path, _use_new_zipfile_serialization=False, **options)


def save_deflated(value, path):
    torch.save(value, path)
    repack(path, compression=zipfile.ZIP_DEFLATED)


def repack(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    """Write a zip archive again with valid CRCs. `change` gives each record's new bytes, or None to leave it out."""
    with zipfile.ZipFile(path) as archive:
        records = {name: change(name.partition("/")[2], archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in records.items():
            if data is not None:
                archive.writestr(name, data)


def save_with_pickle(pickled, path):
    """An archive of torch.save's with these bytes as its pickle."""
    torch.save(None, path)
    repack(path, lambda name, data: pickled if name == "data.pkl" else data)


def save_sharded(weights, directory, index="model.safetensors.index.json", shard="model-{}.safetensors"):
    """A model with one tensor in each shard."""
    directory.mkdir(parents=True, exist_ok=True)
    shards = {name: shard.format(f"{number:05d}-of-{len(weights):05d}") for number, name in enumerate(weights, 1)}
    for name, file in shards.items():
        (save_file if file.endswith("safetensors") else torch.save)({name: weights[name]}, directory / file)
    (directory / index).write_text(json.dumps({"metadata": {}, "weight_map": shards}))


def save_deepspeed_tag(directory, step, weights, *, ranks=2, stage=2, tag=None):
    """The files of DeepSpeed's save_checkpoint. tests/test_real_tools.py holds the reader to the real ones."""
    (folder := directory / (tag or f"global_step{step}")).mkdir(parents=True)
    state = {"module": weights, "optimizer": None if stage else {"state": {}}, "global_steps": step}
    state |= {"dp_world_size": ranks, "mp_world_size": 1, "ds_config": {"zero_optimization": {"stage": stage}}}
    for prefix in [f"zero_pp_rank_{rank}_" for rank in range(ranks)] if stage == 3 else [""]:
        torch.save(state, folder / f"{prefix}mp_rank_00_model_states.pt")
    for rank in range(ranks if stage else 0):
        torch.save({"optimizer_state_dict": {}}, folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    (directory / "latest").write_text(folder.name)
    return folder


def save_empty_records(count, path):
    """A zip64 archive of empty records, which zipfile would take a minute to write."""
    name = b"a/0"
    record = struct.pack("<4s22x2H", b"PK\3\4", len(name), 0) + name
    entry = struct.pack("<4s24x3H12x", b"PK\1\2", len(name), 0, 0) + name
    start, size = len(record), count * len(entry)
    closing = struct.pack("<4sQ12x4Q", b"PK\6\6", 44, count, count, size, start)
    closing += struct.pack("<4sLQL", b"PK\6\7", 0, start + size, 1) + b"PK\5\6" + bytes(4) + b"\xff" * 12 + bytes(2)
    path.write_bytes(record + entry * count + closing)


TORCH_WRITERS = {"zip": torch.save, "deflated": save_deflated, "legacy": save_as_legacy, "tar": save_as_tar}
