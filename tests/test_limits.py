"""Input beyond a stated limit is refused quickly and in little memory, and is not called damage. Real sizes work."""

import gc
import os
import resource
import tarfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn

import ckptkit
from ckptkit.run.formats import bounded_json
from tests.foreign_files import save_as_legacy, save_empty_records, save_sharded, save_with_pickle
from tests.proofs.test_parsers import bounded
from tests.support import assert_same, command, start_python


@pytest.fixture(autouse=True)
def small_heap():
    """A command has few objects for the garbage collector to walk, and this process has millions."""
    gc.freeze()
    yield
    gc.unfreeze()


def doubled(value, wrap, times=40):
    for _ in range(times):
        value = wrap(value)
    return value


def header_of_empty_lists(path):
    header = b'{"a":[' + b"[]," * 33_000_000 + b"[]]}"
    path.write_bytes(len(header).to_bytes(8, "little") + header)


def long_legacy_pickle(path):
    save_as_legacy("mark", path)
    start = path.read_bytes().partition(b"X\4\0\0\0mark")[0]
    path.write_bytes(start + b"K\1" * (33 << 20))


def many_members(path):
    member = tarfile.TarInfo("a").tobuf()
    path.write_bytes(member * 10_001 + bytes(1024))


def shared_submodules(path):
    torch.save(doubled(nn.Linear(1, 1), lambda inner: nn.Sequential(inner, inner)), path)


# For each input: how to write it, and the command that has to refuse it.
BEYOND = {
    "two million records": (lambda path: save_empty_records(2_000_000, path), "verify"),
    "a header of empty lists": (header_of_empty_lists, "verify"),
    "an index of empty lists": (
        lambda path: path.write_bytes(b'{"weight_map":[' + b"[]," * 3_000_000 + b"0]}"),
        "verify",
    ),
    "many tar members": (many_members, "verify"),
    "shared lists": (lambda path: torch.save(doubled([], lambda inner: [inner, inner]), path), "inspect"),
    "a shared string": (lambda path: torch.save(["x" * 1_000_000] * 100_000, path), "inspect"),
    "shared submodules": (shared_submodules, "export"),
    "a pickle of empty lists": (lambda path: save_with_pickle(b"\x80\2" + b"]" * 2_000_000, path), "inspect"),
    "a long legacy pickle": (long_legacy_pickle, "inspect"),
    "an expanded tensor": (lambda path: torch.save({"w": torch.ones(1).expand(1 << 40)}, path), "export"),
}


@pytest.mark.parametrize("name", BEYOND)
def test_input_beyond_a_limit_is_refused(tmp_path, name):
    write, refusing = BEYOND[name]
    write(path := tmp_path / "model.pt")
    with bounded():
        code, output, error = command(refusing, path, *[tmp_path / "out"] * (refusing == "export"))
    assert code == 2 and "limit" in output + error


def test_export_and_import_refuse_before_they_import_torch(tmp_path):
    save_empty_records(1_000_001, tmp_path / "model.pt")
    code = "import sys; sys.modules['torch'] = None; from ckptkit.cli import main; main(sys.argv[1:])"
    for name in ("export", "import"):
        process = start_python(code, name, tmp_path / "model.pt", tmp_path / "out", "--json")
        assert "limit of 1,000,000 records" in process.communicate()[0] and process.returncode == 2


def test_load_says_how_to_pass_a_limit(tmp_path):
    save_empty_records(2_000_000, tmp_path / "model.pt")
    with pytest.raises(ckptkit.CheckpointError, match=r"limit of 1,000,000 records.*check=False"):
        ckptkit.load(tmp_path / "model.pt")


@pytest.mark.parametrize(
    "pickled",
    [
        b"\x80\2Nr\xff\xff\xff\x7f.",
        b"\x80\4\x8e" + (1 << 50).to_bytes(8, "little"),
        b"\x80\2})" + b"\x85" * 200_000 + b"Ns.",
        b"\x80\2})" + b"2\x86" * 99 + b"Ns.",
        b"\x80\2" + b"]" * 50_000 + b"a" * 49_999 + b".",
    ],
    ids=["a huge memo", "a huge string", "a deep key", "a key of shared tuples", "deep lists"],
)
def test_pickles_that_would_take_down_an_unpickler(tmp_path, pickled):
    save_with_pickle(pickled, tmp_path / "model.pt")
    with bounded():
        assert "unexpected" not in command("inspect", tmp_path / "model.pt")[2]


def test_weights_beside_what_is_beyond_a_limit_are_still_read(tmp_path):
    weights = {"w": torch.ones(3)}
    torch.save({"model": weights, "shared": doubled([], lambda inner: [inner, inner])}, tmp_path / "shared.pt")
    save_as_legacy({"model": weights, "buffer": np.zeros(65 << 20, np.uint8)}, tmp_path / "large.pt")
    for name in ("shared.pt", "large.pt"):
        assert_same(ckptkit.load_weights(tmp_path / name), weights)
    os.truncate(tmp_path / "large.pt", os.path.getsize(tmp_path / "large.pt") - 1)
    assert command("verify", tmp_path / "large.pt")[0] == 1


@pytest.mark.parametrize("shift", range(6))
def test_values_are_counted_outside_strings_only_across_the_edge_of_a_piece(shift):
    text = b'{"a":"' + b"x" * ((1 << 20) - 12 + shift) + rb'\\\"[,\\","b":[1,2]}'
    assert bounded_json.parse_object(text, 1 << 30, max_values=4)["b"] == [1, 2]
    with pytest.raises(bounded_json.LimitError):
        bounded_json.parse_object(text, 1 << 30, max_values=3)


def test_more_shards_than_files_that_stay_open(tmp_path):
    weights = {f"w{number}": torch.full((2,), number) for number in range(300)}
    save_sharded(weights, tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 100, limits[1]))
    try:
        assert_same(ckptkit.load_weights(tmp_path), weights)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.tools
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "write",
    [torch.save, save_as_legacy, save_file, lambda state, path: dcp.save(state, checkpoint_id=path)],
    ids=["zip", "legacy", "safetensors", "dcp"],
)
def test_200_000_tensors(tmp_path, write):
    name = "model.layers.{}.mlp.experts.down_proj.weight".format
    write({name(number): torch.full((2, 2), float(number)) for number in range(200_000)}, path := tmp_path / "model")
    assert ckptkit.verify(path).ok and command("inspect", path)[1].count("\n") == 200_001
    assert command("export", path, tmp_path / "out")[0] == 0
    assert ckptkit.load_weights(tmp_path / "out")[name(199_999)][1, 1] == 199_999
