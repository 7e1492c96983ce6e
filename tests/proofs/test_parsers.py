"""Checkpoints whose checksums fit and whose manifest, tree or header is nonsense.

Each ends in a load or a typed error, quickly, in bounded memory, and opens nothing outside its directory.
The quick form is seeded; the long one explores afresh each time.
"""

import json
import os
import resource
import shutil
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptkit
from ckptkit.formats import checksums, manifest, tree
from ckptkit.state import rng
from ckptkit.storage.local import LocalStorage
from tests.fixtures import DIRECTORY, build
from tests.proofs.scenarios import quietly
from tests.support import rewrite_manifest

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


@pytest.mark.parametrize("spoil", [spoil_manifest, spoil_tree, spoil_header])
@pytest.mark.parametrize("kind", ["one-process", "sharded"])
def test_nonsense_with_valid_checksums(run, monkeypatch, spoil, kind, torture, tally):
    directory, opened, open_file, cases = run / "step-00000007", set(), LocalStorage.open, []
    monkeypatch.setattr(
        LocalStorage, "open", lambda self, path, **more: opened.add(path) or open_file(self, path, **more)
    )
    build(False)

    @given(st.data())
    @settings(max_examples=2500 if torture else 80, derandomize=not torture, database=None)
    def check(data):
        shutil.rmtree(run, ignore_errors=True)
        shutil.copytree(DIRECTORY / "format-1" / kind, run)
        spoil(directory, data)
        manager, state = ckptkit.CheckpointManager(run), build(False)
        with bounded(), quietly(), rng.seeded(0):
            ckptkit.verify(run)
            for read in (manager.load, lambda: manager.restore(state), lambda: ckptkit.load_weights(run)):
                with suppress(ckptkit.CheckpointError):
                    read()
        assert {os.path.dirname(path) for path in opened} == {str(directory)}
        cases.append(1)

    check()
    tally("manifests, trees and headers of nonsense", len(cases))


def test_shards_that_claim_terabytes_are_refused_before_any_is_allocated(run):
    shutil.copytree(DIRECTORY / "format-1" / "sharded", run)
    huge = {"shape": [2**42], "parts": [[0, [0], [2**42]]]}
    rewrite_manifest(run / "step-00000007", lambda body: body["shards"][0].update(huge))
    with bounded(), pytest.raises(ckptkit.CorruptCheckpointError, match="larger than its files"):
        ckptkit.CheckpointManager(run).load()


@pytest.mark.parametrize("attributes", [{"_metadata": 1}, {"items": 1}])
def test_a_module_whose_attributes_are_nonsense(run, attributes):
    state = build(True)
    directory = Path(ckptkit.CheckpointManager(run, weights=None).save(1, state).path)
    document = json.loads((directory / "state.json").read_bytes())
    document["entries"]["model"]["state"]["attributes"]["map"] = attributes
    replace_file(directory, "state.json", json.dumps(document).encode())
    with pytest.raises(ckptkit.CheckpointError, match=r"cannot be (matched|rebuilt)"):
        ckptkit.CheckpointManager(run).restore(state)
