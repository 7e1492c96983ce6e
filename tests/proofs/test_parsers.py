"""Checkpoints whose checksums fit and whose manifest, tree, header, pickle or index is nonsense.

Each ends in a load or a typed error, quickly, in bounded memory, and opens nothing outside its directory.
The quick form is seeded; the long one explores afresh each time.
"""

import json
import os
import pickletools
import resource
import shutil
import time
from argparse import Namespace
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

import ckptkit
from ckptkit.run.formats import checksums, manifest, tree
from ckptkit.state import rng
from ckptkit.storage.local import LocalStorage
from tests import foreign_files
from tests.fixtures import DIRECTORY, build, build_fine_tune
from tests.proofs.scenarios import quietly
from tests.support import command, rewrite_manifest

NASTY = [-1, 0, 1, 2**31, 2**40, 2**63, 10**30, 1e308, "", "../../outside", "/etc/passwd", "a/b", "\0", "\ud800"]
NASTY += [[], {}, [2**20, 2**20], [0, 2**62], [[]], None, True, "F64", "tensor", "bytes", "weights", "shared"]
ODD = st.sampled_from(NASTY) | st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["type", "map", "name", "items"]), inner)
    ),
    max_leaves=4,
)


def places_in(value):
    """Every (container, key) below it. Of a long list, such as a generator's state, only the first few."""
    for key in list(value) if isinstance(value, dict) else range(min(len(value), 8)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


def mutate(document, data):
    for _ in range(data.draw(st.integers(1, 2))):
        if not (places := list(places_in(document))):
            break
        container, key = data.draw(st.sampled_from(places))
        action = data.draw(st.sampled_from(["replace", "replace", "graft", "drop", "rename"]))
        if action == "replace":
            container[key] = json.loads(json.dumps(data.draw(ODD)))
        elif action == "graft":
            other, other_key = data.draw(st.sampled_from(places))
            container[key] = json.loads(json.dumps(other[other_key]))
        elif action == "drop" or isinstance(container, list):
            del container[key]
        else:
            container[str(data.draw(ODD))] = container.pop(key)
    return document


def mutated_text(text, data):
    if data.draw(st.integers(0, 5)):
        return json.dumps(mutate(json.loads(text), data)).encode()
    start, end = sorted(data.draw(st.integers(0, len(text))) for _ in range(2))
    return text[:start] + data.draw(st.binary(max_size=4) | st.just(b"[" * 100_000)) + text[end:]


def replace_file(directory, name, contents):
    (directory / name).write_bytes(contents)
    record = {"size": len(contents), "blocks": [checksums.describe(memoryview(contents))]}
    rewrite_manifest(directory, lambda body: body["files"][name].update(record))


def spoil_manifest(directory, data):
    body = json.dumps(json.loads((directory / "manifest.json").read_bytes())["manifest"]).encode()
    (directory / "manifest.json").write_bytes(manifest.seal(mutated_text(body, data)))


def spoil_tree(directory, data):
    replace_file(directory, "state.json", mutated_text((directory / "state.json").read_bytes(), data))


def spoil_header(directory, data):
    name = data.draw(st.sampled_from(sorted(path.name for path in directory.glob("*.safetensors"))))
    contents = (directory / name).read_bytes()
    end = 8 + int.from_bytes(contents[:8], "little")
    header = json.loads(contents[8:end])
    if tree.WEIGHTS_TREE_KEY in header["__metadata__"] and data.draw(st.booleans()):
        inner = mutated_text(header["__metadata__"][tree.WEIGHTS_TREE_KEY].encode(), data)
        header["__metadata__"][tree.WEIGHTS_TREE_KEY] = inner.decode(errors="replace")
        text = json.dumps(header).encode()
    else:
        text = mutated_text(json.dumps(header).encode(), data)
    text += b" " * (-len(text) % 8)
    length = len(text) if data.draw(st.integers(0, 9)) else data.draw(st.integers(0, 2**64 - 1))
    replace_file(directory, name, length.to_bytes(8, "little") + text + contents[end:])


@contextmanager
def bounded():
    """Two seconds of processor time, and 256 MiB of address space beyond the threads' own."""
    limits, started = resource.getrlimit(resource.RLIMIT_AS), time.process_time()
    if os.path.exists("/proc/self/statm"):
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (256 << 20) + 4 * (72 << 20), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert time.process_time() - started < 2


def read_in_every_way(run, state, whole):
    manager = ckptkit.CheckpointManager(run)
    with bounded(), quietly(), rng.seeded(0):
        ckptkit.verify(run)
        for read in (
            manager.load,
            lambda: manager.restore(state),
            lambda: ckptkit.load_weights(run),
            lambda: ckptkit.load_weights(run, entry="model.0"),
        ):
            with suppress(ckptkit.CheckpointError):
                read()
        for name, *arguments in (["inspect", "--json"], ["export", run / "exported"], ["diff", whole]):
            assert "ckptkit: unexpected" not in command(name, run, *arguments)[2]


@pytest.mark.parametrize("spoil", [spoil_manifest, spoil_tree, spoil_header])
@pytest.mark.parametrize("kind", ["format-1/one-process", "format-1/sharded", "format-2/fine-tune"])
def test_nonsense_with_valid_checksums(run, monkeypatch, spoil, kind, torture, tally):
    whole, opened, open_file, cases = DIRECTORY / kind, set(), LocalStorage.open, []
    monkeypatch.setattr(
        LocalStorage, "open", lambda self, path, **more: opened.add(path) or open_file(self, path, **more)
    )
    build(False)

    @given(st.data())
    @settings(max_examples=600 if torture else 40, derandomize=not torture, database=None)
    def check(data):
        shutil.rmtree(run, ignore_errors=True)
        spoil(max(shutil.copytree(whole, run).glob("step-*")), data)
        opened.clear()
        read_in_every_way(run, build_fine_tune(False) if "fine-tune" in kind else build(False), whole)
        assert opened and all(os.path.realpath(path).startswith((str(run), str(whole))) for path in opened)
        cases.append(1)

    check()
    tally("manifests, trees and headers of nonsense", len(cases))


def save_with_spoiled_tree(run, state, spoil):
    directory = Path(ckptkit.CheckpointManager(run, weights=None).save(1, state).path)
    document = json.loads((directory / "state.json").read_bytes())
    spoil(document["entries"])
    replace_file(directory, "state.json", json.dumps(document).encode())


@pytest.mark.parametrize(
    "spoil",
    [
        lambda entries: entries["model"].update(about=-1),
        lambda entries: entries["model"].pop("about"),
        lambda entries: entries["model"].pop("state"),
        lambda entries: entries["model"]["state"].update(map=[]),
        lambda entries: entries["model"]["state"]["map"]["0.bias"].pop("name"),
    ],
)
def test_a_module_whose_node_lacks_a_field(run, tmp_path, spoil):
    save_with_spoiled_tree(run, build(True), spoil)
    with pytest.raises(ckptkit.CorruptCheckpointError, match=r"state\.json"):
        ckptkit.load_weights(run, entry="model.0")
    code, _, error = command("export", run, tmp_path / "exported", "--key=model")
    assert code and "damaged (state.json" in error


def test_a_tuple_whose_items_are_a_tensor(run):
    def spoil(entries):
        parts = entries["optimizer"]["state"]["map"]
        parts["param_groups"][0]["map"]["betas"]["items"] = parts["state"]["pairs"][0][1]["map"]["exp_avg"]

    save_with_spoiled_tree(run, state := build(True), spoil)
    with pytest.raises(ckptkit.CheckpointError, match="its items are no list"):
        ckptkit.CheckpointManager(run).restore(state)


def test_inspecting_an_instance_without_attributes(run):
    state = {"progress": build_fine_tune(True)["progress"]}
    save_with_spoiled_tree(run, state, lambda entries: entries["progress"].pop("attributes"))
    code, _, error = command("inspect", run)
    assert code and "damaged (state.json" in error


def test_shards_that_claim_terabytes_are_refused_before_any_is_allocated(run):
    shutil.copytree(DIRECTORY / "format-1" / "sharded", run)
    huge = {"shape": [2**42], "parts": [[0, [0], [2**42]]]}
    rewrite_manifest(run / "step-00000007", lambda body: body["shards"][0].update(huge))
    with bounded(), pytest.raises(ckptkit.CorruptCheckpointError, match="larger than its files"):
        ckptkit.CheckpointManager(run).load()


@pytest.mark.parametrize("attributes", [{"_metadata": 1}, {"items": 1}])
def test_a_module_whose_attributes_are_nonsense(run, attributes):
    state = build(True)
    save_with_spoiled_tree(run, state, lambda entries: entries["model"]["state"]["attributes"].update(map=attributes))
    state["model"].register_load_state_dict_pre_hook(lambda *_: None)  # which is what `_metadata` is for
    with pytest.raises(ckptkit.CheckpointError, match=r"cannot be (matched|rebuilt)"):
        ckptkit.CheckpointManager(run).restore(state)


ODD_OPCODES = [b"N", b"]", b"}", b")", b"K\0", b"J\xff\xff\xff\xff", b"J\xff\xff\xff\x7f", b"h\0", b"h\5", b"\x88", b""]
ODD_OPCODES += [
    b"\x8a\x08" + (2**62).to_bytes(8, "little"),
    b"X\2\0\0\0..",
    b"X\1\0\0\x000",
    b"ctorch\nSize\n",
    b"G" + bytes(8),
]


def mutated_pickle(pickled, data):
    """The pickle with a value or two exchanged for others, so that it can still be followed but makes no sense."""
    opcodes = list(pickletools.genops(pickled))
    pieces = [
        pickled[start:end] for (_, _, start), (_, _, end) in zip(opcodes, [*opcodes[1:], (0, 0, None)], strict=True)
    ]
    values = [index for index, (opcode, _, _) in enumerate(opcodes) if opcode.stack_after and not opcode.stack_before]
    for _ in range(data.draw(st.integers(1, 2))):
        others = st.sampled_from(ODD_OPCODES) | st.sampled_from([pieces[index] for index in values])
        pieces[data.draw(st.sampled_from(values))] = data.draw(others)
    return b"".join(pieces)


def spoil_file(path, data):
    """Change a file's meaning under valid checksums where its format allows that, and otherwise its bytes."""
    contents = path.read_bytes()
    if data.draw(st.integers(0, 3)):
        if path.suffix == ".json":
            return path.write_bytes(mutated_text(contents, data))
        if path.name == ".metadata":
            return path.write_bytes(mutated_pickle(contents, data))
        if contents.startswith(b"PK") and path.suffix != ".distcp":
            return foreign_files.repack(
                path, lambda name, old: mutated_pickle(old, data) if name == "data.pkl" else old
            )
    used = [index for index, byte in enumerate(contents) if byte]
    start, new = data.draw(st.sampled_from(used)), data.draw(st.binary(min_size=1, max_size=4) | st.just(b"\xff" * 8))
    end = start + len(new) if data.draw(st.integers(0, 5)) else len(contents)
    return path.write_bytes(contents[:start] + new + contents[end:])


def write_training_folder(directory, weights):
    """Trainer's folder around DeepSpeed's, with a sharded model and Accelerate's files beside them."""
    foreign_files.save_deepspeed_tag(directory, 7, weights, ranks=1)
    foreign_files.save_sharded(weights, directory)
    arguments = Namespace(save_only_model=False, fp16=True, distributed_state=Namespace(num_processes=1))
    for name, value in (("training_args.bin", arguments), ("rng_state.pth", {"cpu": torch.ones(1)})):
        torch.save(value, directory / name)
    (directory / "trainer_state.json").write_text(json.dumps({"global_step": 7, "log_history": [{"loss": 1}]}))


def write_foreign(kind, directory):
    layer = nn.Linear(9, 9)
    weights, optimizer = dict(layer.state_dict()), torch.optim.SGD(layer.parameters())
    state = {
        "model": weights,
        "optimizer": optimizer.state_dict(),
        "step": 7,
        "best": np.float64(1),
        "seen": np.ones(2),
    }
    directory.mkdir()
    if kind in foreign_files.TORCH_WRITERS:
        foreign_files.TORCH_WRITERS[kind](state, directory / "last.pt")
    elif kind == "module":
        torch.save(nn.Sequential(layer), directory / "last.pt")
    elif kind == "safetensors":
        save_file(weights, directory / "model.safetensors", {"tied": "bias"})
    elif kind == "sharded":
        foreign_files.save_sharded(weights, directory)
    elif kind == "dcp":
        dcp.save(state, checkpoint_id=directory)
    elif kind == "deepspeed":
        foreign_files.save_deepspeed_tag(directory, 7, weights)
    elif kind == "accelerate":
        for name, value in (("pytorch_model.bin", weights), ("optimizer.bin", state), ("random_states_0.pkl", {})):
            torch.save(value, directory / name)
    else:
        write_training_folder(directory, weights)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "kind",
    [*foreign_files.TORCH_WRITERS, "module", "safetensors", "sharded", "dcp", "deepspeed", "accelerate", "trainer"],
)
def test_nonsense_in_another_tools_checkpoint(tmp_path, monkeypatch, kind, torture, tally):
    write_foreign(kind, whole := tmp_path / "whole")
    files = sorted(path.relative_to(whole) for path in whole.rglob("*") if path.is_file())
    work, opened, open_file, cases = tmp_path / "work", set(), LocalStorage.open, []
    monkeypatch.setattr(
        LocalStorage, "open", lambda self, path, **more: opened.add(path) or open_file(self, path, **more)
    )
    assert ckptkit.verify(whole).ok and ckptkit.load_weights(whole)

    @given(st.data())
    @settings(max_examples=300 if torture else 12, derandomize=not torture, database=None)
    def check(data):
        shutil.rmtree(work, ignore_errors=True)
        opened.clear()
        spoil_file(shutil.copytree(whole, source := work / "source") / data.draw(st.sampled_from(files)), data)
        with bounded(), quietly():
            with suppress(ckptkit.NoCheckpointError):
                ckptkit.verify(source)
            with suppress(ckptkit.CheckpointError):
                ckptkit.load_weights(source)
            for arguments in (["inspect", "--json"], ["export", work / "out"], ["import", work / "run", "--step=7"]):
                code, _, error = command(arguments[0], source, *arguments[1:])
                assert "ckptkit: unexpected" not in error and "out of memory" not in error and (error or not code)
        assert all(os.path.realpath(path).startswith(str(work)) for path in opened)
        cases.append(1)

    check()
    tally("checkpoints of other tools with nonsense in them", len(cases))
