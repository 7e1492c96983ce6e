"""Every kind of damage to every file of a checkpoint is found, and none is loaded."""

import random

import pytest

import ckptkit
from ckptkit import CorruptCheckpointError
from tests.fixtures import DIRECTORY, build
from tests.places import Place
from tests.support import assert_same, marked, plain


def damaged_versions(data, chance, count):
    yield None
    for offset in {0, len(data) - 1, *chance.sample(range(len(data)), count)}:
        yield data[:offset] + bytes([data[offset] ^ 1 << chance.randrange(8)]) + data[offset + 1 :]
        yield data[:offset]
    yield from (data + tail for tail in (b"\0", b"\n", data))


@pytest.mark.parametrize("kind", ["one-process", "sharded", "weights-only"])
def test_each_file_of_a_checkpoint(place, kind, one_s3_client, torture, tally):
    chance, files, cases = random.Random(kind), Place(str(DIRECTORY)).files(f"format-1/{kind}"), 0
    place.manager().save(1, marked(1))
    place.fill("run", files)
    manager, state = place.manager(), build(False)
    untouched = plain(state)
    for name, data in files.items():
        versions = list(damaged_versions(data, chance, (200 if place.is_local else 20) if torture else 2))
        for damaged in versions if torture or not place.options else versions[::5]:
            place.remove(f"run/{name}") if damaged is None else place.write(f"run/{name}", damaged)
            report = place.verify()
            found = {problem.file for problem in report.items[1].problems}
            assert found == {name.partition("/")[2]} and report.resume_from.step == 1
            with pytest.raises(CorruptCheckpointError):
                manager.restore(state, 7)
            assert_same(plain(state), untouched)
            if kind != "weights-only":
                with pytest.warns(ckptkit.CheckpointWarning, match="is damaged"):
                    assert_same(manager.load(), marked(1))
            cases += 1
        place.write(f"run/{name}", data)
    assert place.verify().ok
    tally("damaged files", cases)
