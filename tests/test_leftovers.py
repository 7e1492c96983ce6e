"""Unfinished saves where nothing can lock, so that a killed writer looks like a live one."""

import pytest

from ckptkit import DirectoryInUseError
from ckptkit.run import commit
from tests.support import marked


@pytest.fixture(params=["memory", pytest.param("s3", marks=pytest.mark.s3)])
def store(request, make_place):
    return make_place(request.param)


def test_a_start_removes_nothing_and_a_save_sweeps_only_what_it_has_gone_beyond(store):
    store.manager().save(1, marked(1))
    for step in (2, 5):
        store.fill(f"run/step-0000000{step}", {".incomplete": b"token", "state.json": b"{}"})
    before, manager = store.files(), store.manager()
    steps = manager.steps(marked(0), 9, every=1, background=False)
    assert next(steps) == 2
    assert store.files() == before
    next(steps)
    assert store.steps() == ["step-00000001", "step-00000002-r1", "step-00000005"]
    list(steps)
    assert store.steps() == [f"step-0000000{step}-r1" for step in (7, 8, 9)]


@pytest.mark.parametrize("manifest_comes", ["before the sweep", "in the sweep", "after the sweep"])
def test_a_save_that_is_swept_at_its_last_moment_raises_and_leaves_no_damage(store, monkeypatch, manifest_comes):
    def write_bytes(storage, path, data):
        if not path.endswith("step-00000002/manifest.json"):
            return real_write(storage, path, data)
        folder = storage.split(path)[0]
        with monkeypatch.context() as patch:
            moment = {"before the sweep": "_has_manifest", "in the sweep": "_remove_files"}.get(manifest_comes)
            if moment:
                real = getattr(commit, moment)
                patch.setattr(commit, moment, lambda *where: (real_write(storage, path, data), real(*where))[1])
            was_swept.append(commit.evict(storage, folder))
        return moment or real_write(storage, path, data)

    manager, real_write, was_swept = store.manager(), type(store.storage).write_bytes, []
    manager.save(1, marked(1))
    monkeypatch.setattr(type(store.storage), "write_bytes", write_bytes)
    with pytest.raises(DirectoryInUseError, match="took over"):
        manager.save(2, marked(2))
    assert was_swept == [manifest_comes != "before the sweep"]
    assert [(item.step, item.status) for item in store.verify().items] == [(1, "ok"), (2, "ok")][: 2 - was_swept[0]]
