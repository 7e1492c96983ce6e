"""Other tools' single files: every command opens what `verify` recognises, or says why not."""

import gzip
import io
import json
import mmap
import os
import pickle
import tarfile
from argparse import Namespace
from collections import Counter, OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn
from torch.package import PackageExporter

import ckptkit
from ckptkit import CheckpointManager, CheckpointWarning, CorruptCheckpointError, UnsupportedStateError
from ckptkit.readers.tools import known_formats, pickles, zip_contents
from ckptkit.readers.tools.interface import identify
from ckptkit.run.formats import safetensors
from ckptkit.run.formats.shards import Box
from ckptkit.state.devices.lazy import read_tensor
from ckptkit.state.devices.memory import DTYPES
from ckptkit.storage import locate
from ckptkit.storage.files import FileReader
from ckptkit.storage.streams import StreamReader
from tests.foreign_files import (
    LFS_POINTER,
    TORCH_WRITERS,
    WEB_PAGE,
    repack,
    save_as_legacy,
    save_as_tar,
    save_sharded,
    save_with_pickle,
)
from tests.support import assert_same, command, flip_bit, make_model, make_state, plain, problems
from tests.test_convert import exported, in_order
from tests.test_verify_others import Bomb


class Config:
    def __init__(self):
        self.rate, self.itself = 0.1, self


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(2, 3, bias=False)
        self.register_buffer("kept", torch.ones(2))
        self.register_buffer("scratch", torch.ones(2), persistent=False)
        self.config = Config()


def some_weights():
    base = torch.arange(48.0).reshape(6, 8)
    return {"a.turned": base.T, "a.slice": base[2:5, ::3], "b.count": torch.arange(3), "b.wide": torch.ones(2).double()}


def test_the_tar_files_of_these_tests_are_torchs(tmp_path):
    save_as_tar(some_weights(), tmp_path / "old")
    assert_same(torch.load(tmp_path / "old", weights_only=False), some_weights())


@pytest.mark.parametrize("kind", TORCH_WRITERS)
def test_every_command_opens_every_format_of_torch_save_and_runs_no_code(tmp_path, run, kind):
    weights, path = some_weights(), tmp_path / "last.pth.tar"
    strays = {"store": {"params": {}}, "note": "text"}
    contents = {"state_dict": weights | strays, "config": Config(), "hook": Bomb(tmp_path / "ran"), "iteration": 7}
    TORCH_WRITERS[kind](contents, path)
    (item,) = ckptkit.verify(tmp_path).items
    assert (item.kind, item.status, item.step) == ("torch", "ok" if kind in ("zip", "deflated") else "unchecked", 7)
    assert all(text in command("inspect", path)[1] for text in ("float32 [8, 6]", "test_foreign_files.Config", "0.1"))
    assert_same(ckptkit.load_weights(path), weights)
    assert_same(exported(path, tmp_path / "out"), in_order(weights))
    assert "entry 'config'" in command("import", path, run)[2]
    assert command("import", path, run, "--drop=config", "--drop=hook")[0] == 0
    assert_same(CheckpointManager(run).load(7), {"state_dict": weights | strays, "iteration": 7})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", [1, 2, 5])
@pytest.mark.parametrize("write", [torch.save, save_as_legacy])
def test_a_pickled_module_gives_its_state_dict(tmp_path, write, protocol):
    def make():
        shared = Layer()
        return nn.Sequential(shared, nn.BatchNorm1d(3), nn.Sequential(shared))

    model, fresh = make(), make()
    for name, contents in (("bare", nn.DataParallel(model)), ("inside", {"epoch": 1, "model": model})):
        write(contents, path := tmp_path / name, pickle_protocol=protocol)
        assert_same(exported(path, tmp_path / f"{name}.safetensors"), in_order(model.state_dict()))
        ckptkit.load_weights(path, fresh)
        assert_same(fresh.state_dict(), model.state_dict())


def test_a_stray_entry_goes_only_to_a_model_that_has_it(tmp_path):
    class WithExtraState(nn.Linear):
        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.extra = state

    saved, fresh = WithExtraState(2, 2), WithExtraState(2, 2)
    saved.extra, fresh.extra = Counter(a=1), None
    state = saved.state_dict()
    state["pyro_param_store"] = {"params": {"scale": torch.ones(1)}}
    torch.save({"model_state_dict": state, "args": Namespace()}, tmp_path / "model.pt")
    with pytest.warns(CheckpointWarning, match="left out: pyro_param_store"):
        ckptkit.load_weights(tmp_path / "model.pt", fresh)
    assert_same(fresh.state_dict(), saved.state_dict())


def test_a_loss_at_the_top_is_not_taken_for_the_weights(tmp_path):
    torch.save({"loss": torch.ones(3), "net": make_model().state_dict()}, tmp_path / "last.pt")
    code, _, error = command("export", tmp_path / "last.pt", tmp_path / "out")
    assert code == 2 and "There are weights under net:" in error


def test_what_only_torch_can_build_goes_through_its_restricted_loader(tmp_path):
    state = OrderedDict(sparse=torch.eye(3).to_sparse(), conjugate=torch.tensor([1 + 2j]).conj(), plain=torch.ones(2))
    torch.save(state, tmp_path / "model.pt")
    assert_same(ckptkit.load_weights(tmp_path / "model.pt"), state)
    assert "no plain tensor" in command("export", tmp_path / "model.pt", tmp_path / "out")[2]
    torch.save({"model": state, "hook": Bomb(tmp_path / "ran")}, tmp_path / "model.pt")
    with pytest.raises(UnsupportedStateError, match=r"sparse in .* without running code"):
        ckptkit.load_weights(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_open_gives_the_whole_tree_and_any_part_of_a_tensor(tmp_path):
    torch.save({"model": some_weights(), "rates": [0.1, (None, b"\xff")], "best": np.int32(4)}, tmp_path / "last.pt")
    storage, path = locate(tmp_path / "last.pt")
    with known_formats.session(storage) as session:
        root = identify(session.place(path)).open().root
        turned = root["model"]["a.turned"]
        assert (turned.name, turned.dtype, turned.shape, turned.strides) == (
            "model/a.turned",
            "float32",
            (8, 6),
            (1, 8),
        )
        assert_same(read_tensor(turned, Box((2, 1), (3, 4))), some_weights()["a.turned"][2:5, 1:5])
    assert root["rates"] == [0.1, (None, b"\xff")] and root["best"].data == b"\4\0\0\0"


SCALARS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text("a\n\\\0é\ud800")
    | st.just("é" * 3000)
)
KEYS = st.text("ab", max_size=3) | st.integers(-9, 2**40)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner), max_leaves=8
)


@given(VALUES, st.integers(0, 5))
@settings(max_examples=60)
def test_a_traced_pickle_has_the_values_that_were_pickled(value, protocol):
    data = pickle.dumps([value, value], protocol)
    assert pickles.trace(StreamReader(io.BytesIO(data + b"more")))[:2] == ([value, value], len(data))
    with pytest.raises(pickles.CutPickleError):
        pickles.trace(StreamReader(io.BytesIO(data[: len(data) // 2])))


def save_program(kind, path):
    model = nn.Linear(64, 64)
    if kind == "TorchScript":
        torch.jit.save(torch.jit.script(model), path)
    elif kind == "torch.export":
        torch.export.save(torch.export.export(model, (torch.ones(1, 64),)), path)
    else:
        with PackageExporter(path) as exporter:
            exporter.extern("**")
            exporter.save_pickle("model", "model.pkl", model)
    return model.weight.detach().numpy().tobytes()


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["TorchScript", "torch.export", "torch.package"])
def test_programs_are_checked_and_called_what_they_are(tmp_path, kind):
    weight = save_program(kind, path := tmp_path / ("model.pt2" if "export" in kind else "model"))
    (item,) = ckptkit.verify(tmp_path).items
    assert (item.status, item.note, item.can_resume) == ("ok", f"a {kind} archive", False)
    assert command("inspect", path)[0] == 0
    for arguments in (["export", path, tmp_path / "out"], ["import", path, tmp_path / "out", "--step=1", "--trust"]):
        code, _, error = command(*arguments)
        assert (code, error.count("\n")) == (2, 1) and f"is a {kind} archive" in error
    with pytest.raises(UnsupportedStateError, match=kind):
        ckptkit.load_weights(path)
    flip_bit(path, path.read_bytes().index(weight) + 9)
    assert "checksum mismatch" in problems(tmp_path)[0]
    os.truncate(path, 9000)
    assert "cut short" in problems(tmp_path)[0]


@pytest.mark.parametrize("is_torchs", [True, False])
def test_every_cut_of_a_tar_is_damage(tmp_path, is_torchs):
    save_as_tar(some_weights(), path := tmp_path / "model.pth.tar")
    if not is_torchs:
        with tarfile.open(path, "w") as archive:
            archive.add(__file__, "weights")
        assert "is a tar archive that torch did not write" in command("export", path, tmp_path / "out")[2]
    assert ckptkit.verify(path).items[0].status == "unchecked"
    with tarfile.open(path) as archive:
        archive.getmembers()
        end = archive.offset + 1024
    for size in (path.stat().st_size - 1, *range(end - 512, 0, -256)):
        os.truncate(path, size)
        assert ckptkit.verify(path).items[0].status == "damaged", size


@pytest.mark.parametrize(("lost", "protocol"), [("1", 2), ("2", 2), ("2", 4)])
def test_a_save_that_raised_midway_and_a_blank_tail_are_damage(tmp_path, lost, protocol):
    torch.save(some_weights(), tmp_path / "a.pt", pickle_protocol=protocol)
    repack(tmp_path / "a.pt", lambda name, data: None if name == f"data/{lost}" else data)
    save_as_legacy({"a": torch.ones(500), "b": torch.ones(500)}, tmp_path / "b.pt")
    (tmp_path / "b.pt").write_bytes((tmp_path / "b.pt").read_bytes()[:-3000] + bytes(3000))
    first, second = problems(tmp_path)
    assert f"storage '{lost}' are missing" in first and "blank" in second


@pytest.mark.parametrize("contents", [LFS_POINTER, WEB_PAGE, b'<?xml version="1.0"?>\n<Error><Code>Denied'])
def test_a_failed_download_is_damage_under_any_usual_name(tmp_path, contents):
    names = ["model.bin", "net.th", "model.fp16.safetensors", "optimizer.bin", "random_states_0.pkl", "w.gguf"]
    names += ["model.onnx", "tf_model.h5", "flax_model.msgpack", "a.pt2", "best.tar", "model.safetensors.index.json"]
    for name in (*names, "index.html", "picture.png"):
        (tmp_path / name).mkdir()
        (tmp_path / name / name).write_bytes(contents)
        if name in names:
            code, output, _ = command("verify", tmp_path / name)
            assert code == 1 and "not the checkpoint" in output, name
        else:
            assert command("verify", tmp_path / name)[0] == 2


def test_a_healthy_file_of_another_library_is_not_called_damaged(tmp_path):
    (tmp_path / "plain.ckpt").write_bytes(pickle.dumps({"a": 1}))
    (tmp_path / "packed.pt").write_bytes(gzip.compress(b"weights"))
    with open(tmp_path / "arrays.pt", "wb") as file:
        np.savez(file, np.ones(3))
    for name, code, what in (("plain.ckpt", 0, "a plain pickle"), ("packed.pt", 2, "gzip"), ("arrays.pt", 2, "a zip")):
        assert command("verify", tmp_path / name)[0] == code and what in command("verify", tmp_path / name)[1]
        for arguments in (["inspect"], ["export", tmp_path / "out"], ["import", tmp_path / "out"]):
            code, _, error = command(arguments[0], tmp_path / name, *arguments[1:])
            assert code == 2 and what in error


@pytest.mark.parametrize("index", ["", "{}", '{"weight_map": {}}', '{"weight_map": {"a": 1}}'])
def test_an_index_that_lists_nothing_is_damage(tmp_path, index):
    (tmp_path / "diffusion_pytorch_model.safetensors.index.fp16.json").write_text(index)
    assert [command(name, tmp_path)[0] for name in ("verify", "inspect")] == [1, 1]


def test_each_torch_shard_is_checked_once_and_held_to_the_index(tmp_path, monkeypatch):
    save_sharded(some_weights(), tmp_path, "pytorch_model.bin.index.json", "pytorch_model-{}.bin")
    checks, check = [], zip_contents.damaged_records
    monkeypatch.setattr(zip_contents, "damaged_records", lambda *arguments: checks.append(1) or check(*arguments))
    assert_same(ckptkit.load_weights(tmp_path), some_weights())
    assert len(checks) == len(some_weights())
    torch.save({"other": torch.ones(1)}, tmp_path / "pytorch_model-00001-of-00004.bin")
    assert "lacks a.turned" in problems(tmp_path)[0]
    with pytest.raises(CorruptCheckpointError, match=r"lacks a\.turned"):
        ckptkit.load_weights(tmp_path)


def test_export_reads_only_the_weights_of_a_legacy_file(tmp_path, monkeypatch):
    save_as_legacy({"model": some_weights(), "optimizer": torch.ones(1_000_000)}, tmp_path / "last.pt")
    sizes, read = [], FileReader.read_into
    monkeypatch.setattr(FileReader, "read_into", lambda *arguments: sizes.append(len(arguments[2])) or read(*arguments))
    assert command("export", tmp_path / "last.pt", tmp_path / "out")[0] == 0 and 0 < sum(sizes) < 100_000


def test_load_weights_falls_back_on_a_backup(tmp_path):
    for value in (1.0, 2.0):
        ckptkit.save({"w": torch.full((900,), value)}, tmp_path / "model.pt", backups=1)
    flip_bit(tmp_path / "model.pt", 2000)
    with pytest.warns(CheckpointWarning, match="tensor w.*backup-1"):
        assert ckptkit.load_weights(tmp_path / "model.pt")["w"][0] == 1


def test_load_weights_starts_again_if_the_file_is_rewritten_after_its_check(tmp_path, monkeypatch):
    def save(value):
        torch.save({"a": torch.full((9,), value), "b": torch.full((9,), value)}, tmp_path / "model.pt")

    def rewrite_once(self, offset, buffer):
        count = read(self, offset, buffer)
        if bytes(buffer) == torch.ones(9).numpy().tobytes():
            save(2.0)
        return count

    save(1.0)
    os.utime(tmp_path / "model.pt", (0, 0))
    read = FileReader.read_into
    monkeypatch.setattr(FileReader, "read_into", rewrite_once)
    assert [tensor[0] for tensor in ckptkit.load_weights(tmp_path / "model.pt").values()] == [2, 2]


def test_load_without_the_check(tmp_path):
    with torch.serialization.skip_data():
        ckptkit.save({"w": torch.ones(9)}, skipped := tmp_path / "skipped.pt")
    ckptkit.save({"w": torch.ones(9)}, edited := tmp_path / "edited.pt")
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        ckptkit.load(edited, mmap=True)["w"][0] = 5
    for path in (skipped, edited):
        with open(path, "rb") as file:
            for source in (path, file):
                with pytest.raises(CorruptCheckpointError, match="pass check=False"):
                    ckptkit.load(source)
                assert_same(ckptkit.load(source, check=False), torch.load(path))
    os.truncate(edited, 500)
    with pytest.raises(CorruptCheckpointError, match="cut short") as caught:
        ckptkit.load(edited, check=False)
    assert "check=False" not in str(caught.value)


def test_the_library_reads_every_dtype_of_an_export(place, tmp_path):
    weights = {name: torch.zeros(2, dtype=dtype) for name, dtype in DTYPES.items()}
    torch.save(weights, tmp_path / "all.pt")
    options = [f"-o{key}={json.dumps(value)}" for key, value in (place.options or {}).items()]
    assert command("export", tmp_path / "all.pt", place / "out", *options)[0] == 0
    (tmp_path / "copy").write_bytes(place.read("out/model.safetensors"))
    assert_same(in_order(load_file(tmp_path / "copy")), in_order(weights))


@pytest.mark.parametrize("place", ["disk", "memory"], indirect=True)
def test_an_export_that_the_library_refuses_is_not_published(place, tmp_path, monkeypatch):
    def garbled(*arguments):
        opening, header = lay_out(*arguments)
        return opening.replace(b"F32", b"F33"), header

    save_file({"w": torch.ones(2)}, tmp_path / "in.safetensors")
    lay_out = safetensors.lay_out
    monkeypatch.setattr(safetensors, "lay_out", garbled)
    code, _, error = command("export", tmp_path / "in.safetensors", place / "out")
    assert code == 2 and "library cannot open" in error and place.names("out") == []


@pytest.mark.parametrize("trust", [[], ["--trust"]])
@pytest.mark.parametrize(
    ("name", "entries", "step"),
    [
        ("step_1.pt", {"global_step": 5, "step": 2}, 5),
        ("last.pt", {"step": torch.tensor(6)}, 6),
        ("last.pt", {"iter_num": np.int64(7)}, 7),
        ("last.pt", {"meta": {"iter": 8}}, 8),
        ("step_9.pt", {"epoch": 1}, 9),
        ("epoch2_iter9.pt", {"epoch": 2}, None),
        ("last.pt", {}, None),
    ],
)
def test_import_takes_the_step_from_the_file(tmp_path, run, name, entries, step, trust):
    torch.save({"model": some_weights(), **entries}, tmp_path / name)
    code, _, error = command("import", tmp_path / name, run, *trust)
    if step is None:
        assert code == 2 and "pass --step" in error and not run.exists()
    else:
        assert [checkpoint.step for checkpoint in CheckpointManager(run).checkpoints()] == [step]


def test_import_keeps_every_value_as_torch_would_load_it(tmp_path, run):
    contents = plain(make_state(width=100, steps=2)) | {"seen": {1, 2}, "size": torch.Size([2]), "by_pair": {(1, 2): 3}}
    contents |= {
        "array": np.ones((30, 4), order="F"),
        "leaf": nn.Parameter(torch.ones(300)),
        "tied": [torch.ones(99)] * 2,
    }
    contents["images"] = torch.randn(2, 3, 9, 9).to(memory_format=torch.channels_last)
    torch.save(contents, tmp_path / "last.pt")
    assert command("import", tmp_path / "last.pt", run, "--step=2")[0] == 0
    loaded = CheckpointManager(run).load()
    assert_same(loaded, contents)
    assert loaded["tied"][0] is loaded["tied"][1] and loaded["images"].stride() == contents["images"].stride()


def test_a_pickle_of_the_users_own_kind_is_not_damage(tmp_path):
    save_with_pickle(b"compressed by a pickle module of the user's", path := tmp_path / "model.pt")
    assert [command(name, path)[0] for name in ("verify", "inspect")] == [0, 2]
    flip_bit(path, path.read_bytes().index(b"compressed"))
    assert [command(name, path)[0] for name in ("verify", "inspect")] == [1, 1]
