"""The parsers refuse bad input with a typed error, and the format is what docs/format.md says."""

import json
import os
from pathlib import Path

import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

import ckptkit
from ckptkit.errors import FormatError
from ckptkit.run.formats import bounded_json, manifest, safetensors
from tests.support import marked, rewrite_manifest


def test_a_stranger_can_verify_a_checkpoint(manager):
    directory = Path(manager.save(1, marked(1)).path)
    raw = (directory / "manifest.json").read_bytes()
    assert raw[12:44].decode() == xxhash.xxh3_128_hexdigest(raw[57:-2])
    files = json.loads(raw)["manifest"]["files"]
    assert len(files) == 3
    for name, file in files.items():
        assert [block[:16] for block in file["blocks"]] == [xxhash.xxh3_64_hexdigest((directory / name).read_bytes())]


def test_every_flipped_bit_in_a_manifest_is_damage_and_never_a_newer_version(manager):
    whole = Path(manager.save(1, marked(1)).path, "manifest.json").read_bytes()
    for position in range(len(whole) * 8):
        altered = bytearray(whole)
        altered[position // 8] ^= 1 << position % 8
        with pytest.raises(FormatError):
            manifest.parse(bytes(altered))


def renaming(name):
    return lambda body: body["files"].update({name: body["files"].pop("state.json")})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        *((renaming(name), "plain file name") for name in ("../x", "/etc/passwd", "a/b", "a\\b", "..", "", "x\n")),
        (lambda body: body.update(step=2), "records step 2"),
        (lambda body: body.update(step="1"), "'step'"),
        (lambda body: body.update(block_size=0), "block size"),
        (lambda body: body.update(block_size=1 << 40), "block size"),
        (lambda body: body.update(created="today"), "'created'"),
        (lambda body: body.update(metrics={"loss": []}), "not a number"),
        (lambda body: body.update(files={}), "does not list"),
        (lambda body: body["files"].pop("state.json"), "does not list"),
        (lambda body: body["files"]["state.json"].update(blocks=[]), "do not cover"),
        (lambda body: body["files"]["state.json"].update(size=1 << 60), "do not cover"),
        (lambda body: body.update(extra=json.loads("[" * 300 + "]" * 300)), "deeper than the limit of 256"),
    ],
)
def test_a_manifest_that_is_wrong_despite_its_checksum(manager, change, cause):
    rewrite_manifest(manager.save(1, marked(1)).path, change)
    with pytest.raises(ckptkit.CorruptCheckpointError, match=cause):
        manager.load()


def test_a_huge_manifest_is_refused_unread(manager):
    size = 129 << 20 if os.name == "nt" else 1 << 40  # Windows really writes the zeros
    os.truncate(Path(manager.save(1, marked(1)).path, "manifest.json"), size)
    with pytest.raises(ckptkit.CorruptCheckpointError, match="beyond the limit"):
        manager.load()


def header(text):
    return len(text).to_bytes(8, "little") + text.encode()


@pytest.mark.parametrize(
    ("opening", "cause"),
    [
        ((1 << 62).to_bytes(8, "little"), "beyond the limit"),
        ((1000).to_bytes(8, "little"), "cut short inside its header"),
        (header('{"a":' * 100_000), "deeper"),
        (header("[]"), "not a JSON object"),
        (header('{"__metadata__":{"a":1}}'), "map of strings"),
        (header('{"a":{"dtype":"F32","shape":[2],"data_offsets":[0,4]}}'), "invalid"),
        (header('{"a":{"dtype":"F32","shape":[-1,-1],"data_offsets":[0,4]}}'), "invalid"),
        (header('{"a":{"dtype":[],"shape":[1],"data_offsets":[0,4]}}'), "invalid"),
        (header('{"a":{"dtype":"U8","shape":[2],"data_offsets":[2,4]}}'), "gap"),
        (header('{"a":{"dtype":"U8","shape":[1000000],"data_offsets":[0,1000000]}}'), "cut short by 999,996"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tensor_headers(opening, cause):
    with pytest.raises(FormatError, match=cause):
        safetensors.parse(opening, len(opening) + 4)


TRICKY_TEXT = st.text('[]{}"\\a', max_size=6)


@given(
    st.recursive(
        TRICKY_TEXT, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TRICKY_TEXT, inner, max_size=3)
    )
)
def test_nesting_is_measured_exactly_whatever_the_strings_hold(value):
    def depth(node):
        if isinstance(node, str):
            return 0
        return 1 + max(map(depth, node.values() if isinstance(node, dict) else node), default=0)

    for _ in range(bounded_json.MAX_NESTING - depth(value) - 1):
        value = [value]
    assert bounded_json.parse_object(json.dumps({"": value}).encode(), 1 << 20) == {"": value}
    with pytest.raises(FormatError, match="deeper"):
        bounded_json.parse_object(json.dumps({"": [value]}).encode(), 1 << 20)
