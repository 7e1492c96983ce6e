import errno
import io
import os
import pickle
import signal
import stat
import threading
import zipfile
from argparse import Namespace

import pytest
import torch
from safetensors.torch import save_file

import ckptkit
from ckptkit import CheckpointWarning, CorruptCheckpointError
from ckptkit.storage.files import FileReader, FileWriter
from tests.support import assert_same, flip_bit, make_state, plain, run_python, start_python, tree_of

BLOCK = 8 << 20


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def large(seed=0):
    return {"a": torch.arange(5_000_001) + seed, "b": torch.arange(7.0), "c": torch.arange(3_000_000.0)}


@pytest.mark.parametrize("make", [lambda: plain(make_state(steps=2)), large, lambda: torch.ones(2), lambda: None])
def test_the_file_is_an_ordinary_torch_file_with_no_sidecar(path, make):
    obj = make()
    ckptkit.save(obj, path)
    assert os.listdir(path.parent) == ["model.pt"]
    assert zipfile.ZipFile(path).testzip() is None
    assert_same(torch.load(path), obj)
    assert_same(ckptkit.load(path), obj)
    assert_same(ckptkit.load(str(path), mmap=True), obj)


def test_it_takes_torchs_arguments(path):
    ckptkit.save(Namespace(w=torch.ones(2)), path, pickle, 4)
    with pytest.raises(pickle.UnpicklingError), pytest.warns(UserWarning, match="protocol 4"):
        ckptkit.load(path)
    assert ckptkit.load(path, "meta", weights_only=False, encoding="latin1").w.is_meta
    assert ckptkit.load(path, lambda storage, location: storage, pickle).w.tolist() == [1, 1]


def test_a_refusal_by_torch_is_not_taken_for_damage(path):
    ckptkit.save({"step": 1}, path)
    ckptkit.save(Namespace(step=2), path, backups=1)
    with pytest.raises(pickle.UnpicklingError):
        ckptkit.load(path)


def test_file_objects(path):
    buffer = io.BytesIO()
    buffer.write(b"prefix")
    ckptkit.save(large(), buffer)
    buffer.seek(6)
    assert_same(ckptkit.load(buffer), large())
    with open(path, "wb") as file:
        ckptkit.save([1], file)
        assert torch.load(path) == [1]
    buffer.getbuffer()[BLOCK] ^= 1
    buffer.seek(6)
    with pytest.raises(CorruptCheckpointError, match="tensor a"):
        ckptkit.load(buffer)
    with pytest.raises(ValueError, match="backups need the path"):
        ckptkit.save(1, io.BytesIO(), backups=1)


@pytest.mark.parametrize("name", ["a b [1] é 模型.pt", "model.3", "x", "n" * 255, "é" * 127, "a::b", "*"])
def test_any_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    for version in range(3):
        ckptkit.save(version, name, backups=1)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert ckptkit.load(f"~/{name}") == 2
    assert [entry for entry in os.listdir() if not entry.startswith(".")] == [name]
    assert len(os.listdir()) == 2


def test_it_follows_a_link_and_keeps_the_mode(tmp_path, path):
    (tmp_path / "elsewhere").mkdir()
    target = tmp_path / "elsewhere" / "real.pt"
    path.symlink_to(target)
    umask = os.umask(0o027)
    try:
        ckptkit.save(1, path)
    finally:
        os.umask(umask)
    assert stat.S_IMODE(target.stat().st_mode) == 0o640
    target.chmod(0o606)
    ckptkit.save(2, path, backups=1)
    assert path.is_symlink()
    assert (torch.load(target), stat.S_IMODE(target.stat().st_mode)) == (2, 0o606)
    target.write_bytes(b"")
    with pytest.warns(CheckpointWarning):
        assert ckptkit.load(path) == 1


def test_a_pipe_is_written_to_and_not_replaced(path):
    os.mkfifo(path)
    received = []
    reader = threading.Thread(target=lambda: received.append(path.read_bytes()))
    reader.start()
    ckptkit.save([7], path)
    reader.join()
    assert stat.S_ISFIFO(path.stat().st_mode)
    assert torch.load(io.BytesIO(received[0])) == [7]


def test_bad_paths_name_the_cause(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        ckptkit.save(1, tmp_path / "nowhere" / "x.pt")
    with pytest.raises(IsADirectoryError):
        ckptkit.save(1, tmp_path)
    with pytest.raises(FileNotFoundError):
        ckptkit.load(tmp_path / "x.pt")
    with pytest.raises(ValueError, match="at least 0"):
        ckptkit.save(1, tmp_path / "x.pt", backups=-1)
    assert os.listdir(tmp_path) == []


def test_a_denied_permission_is_raised(shared_dir, unprivileged):
    path = shared_dir / "model.pt"
    ckptkit.save(1, path)
    path.chmod(0o444)
    with unprivileged(), pytest.raises(PermissionError):
        ckptkit.save(2, path)
    path.chmod(0o666)
    shared_dir.chmod(0o555)
    with unprivileged(), pytest.raises(PermissionError, match=r"/model\.pt"):
        ckptkit.save(2, path)
    shared_dir.chmod(0o777)
    assert (os.listdir(shared_dir), torch.load(path)) == (["model.pt"], 1)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
@pytest.mark.parametrize("block", [0, 2, 6])
def test_a_failed_write_leaves_the_old_file_and_no_litter(path, monkeypatch, error, block):
    ckptkit.save("old", path)
    before, write_block = tree_of(path.parent), FileWriter.write_block

    def failing(self, offset, data):
        if offset == block * BLOCK:
            raise error
        write_block(self, offset, data)

    monkeypatch.setattr(FileWriter, "write_block", failing)
    with pytest.raises(type(error)):
        ckptkit.save(large(), path, backups=2)
    assert tree_of(path.parent) == before


def test_a_really_full_disk(small_disk):
    ckptkit.save("old", small_disk / "model.pt")
    before = tree_of(small_disk)
    with pytest.raises(OSError, match="No space left"):
        ckptkit.save(large(), small_disk / "model.pt", backups=1)
    assert tree_of(small_disk) == before


def test_an_unpicklable_value_leaves_the_old_file(path):
    ckptkit.save("old", path)
    before = tree_of(path.parent)
    with pytest.raises(TypeError, match="pickle"):
        ckptkit.save({"lock": threading.Lock()}, path, backups=1)
    assert tree_of(path.parent) == before


def test_backups_keep_the_previous_versions_and_load_falls_back(path):
    for version in range(1, 6):
        ckptkit.save(torch.full((100,), version), path, backups=2)
    names = sorted(os.listdir(path.parent))
    assert names == [".model.pt.backup-3", ".model.pt.backup-4", "model.pt"]
    os.truncate(path, 300)
    with pytest.warns(CheckpointWarning, match="cut short.*backup-4"):
        assert ckptkit.load(path)[0] == 4
    (path.parent / names[1]).write_bytes(bytes(1000))
    with pytest.warns(CheckpointWarning, match="zeros.*backup-3"):
        assert ckptkit.load(path)[0] == 3
    assert ckptkit.verify(path).resume_from.path == str(path.parent / names[0])
    (path.parent / names[0]).write_bytes(b"")
    with pytest.raises(CorruptCheckpointError, match="empty"):
        ckptkit.load(path)


def test_backups_without_hard_links(path, monkeypatch):
    def refuse(source, target):
        raise OSError(errno.EPERM, "no hard links here")

    monkeypatch.setattr(os, "link", refuse)
    ckptkit.save(large(1), path, backups=1)
    ckptkit.save(large(2), path, backups=1)
    assert_same(torch.load(path.parent / ".model.pt.backup-1"), large(1))


def test_a_deleted_file_is_missing_even_with_backups(path):
    ckptkit.save(1, path)
    ckptkit.save(2, path, backups=1)
    path.unlink()
    with pytest.raises(FileNotFoundError):
        ckptkit.load(path)


def test_a_path_is_read_once_and_torch_gets_no_damaged_record(path, monkeypatch):
    ckptkit.save([torch.zeros(3), torch.zeros(3 << 20)], path)
    counts, seen, read_into = [], [], FileReader.read_into
    monkeypatch.setattr(FileReader, "read_into", lambda *arguments: counts.append(read_into(*arguments)) or counts[-1])
    ckptkit.load(path)
    assert 1 <= sum(counts) / path.stat().st_size < 1.1
    flip_bit(path, 6 << 20)
    with pytest.raises(CorruptCheckpointError, match="checksum mismatch in tensor 1"):
        ckptkit.load(path, map_location=lambda storage, _: seen.append(len(storage)) or storage)
    assert seen == [12]


@pytest.mark.parametrize("source", ["stream", "path"])
def test_every_flipped_bit_is_found_or_harmless(path, source):
    obj = {"w": torch.arange(1.0, 9.0), "step": 3}
    ckptkit.save(obj, path)
    whole, found = path.read_bytes(), 0
    positions = range(0, len(whole) * 8, 1 if source == "stream" else 5)
    for position in positions:
        altered = bytearray(whole)
        altered[position // 8] ^= 1 << position % 8
        path.write_bytes(altered) if source == "path" else None
        try:
            loaded = ckptkit.load(path if source == "path" else io.BytesIO(altered))
        except CorruptCheckpointError:
            found += 1
        else:
            assert_same(loaded, obj, f"with bit {position} flipped, the value")
    assert found > len(positions) // 3


@pytest.mark.parametrize("zipped", [True, False])
def test_every_cut_is_found(zipped):
    buffer = io.BytesIO()
    ckptkit.save({"w": torch.ones(9), "n": torch.arange(3)}, buffer, _use_new_zipfile_serialization=zipped)
    whole = buffer.getvalue()
    assert ckptkit.load(io.BytesIO(whole))["n"].tolist() == [0, 1, 2]
    for size in range(len(whole)):
        with pytest.raises(CorruptCheckpointError):
            ckptkit.load(io.BytesIO(whole[:size]))


@pytest.mark.parametrize("protocol", [2, 4])
def test_damage_is_named_by_tensor(path, protocol):
    state = plain(make_state(steps=1))
    torch.save(state, path, pickle_protocol=protocol)
    moment = state["optimizer"]["state"][4]["exp_avg"]
    flip_bit(path, path.read_bytes().index(moment.numpy().tobytes()) + 5)
    with pytest.raises(CorruptCheckpointError, match="tensor optimizer/state/4/exp_avg\\)"):
        ckptkit.load(path)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>404</html>", "HTML page"),
        (b"hello", "neither torch.save nor safetensors wrote it"),
    ],
)
def test_things_that_arrive_under_a_checkpoints_name(path, contents, cause):
    path.write_bytes(contents)
    with pytest.raises(CorruptCheckpointError, match=cause):
        ckptkit.load(path)


def test_the_remains_of_a_failed_torch_save_are_damage(path):
    with pytest.raises(TypeError):
        torch.save(threading.Lock(), path)
    with pytest.raises(CorruptCheckpointError, match=r"no data\.pkl"):
        ckptkit.load(path)


def test_files_without_checksums_load_and_are_called_unchecked(path):
    ckptkit.save(large(), path, _use_new_zipfile_serialization=False)
    assert_same(ckptkit.load(path), large())
    assert ckptkit.verify(path).items[0].status == "unchecked"
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(large(), path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(ckptkit.load(path), large())
    assert ckptkit.verify(path).items[0].status == "unchecked"


def test_an_archive_that_was_repacked_with_compression(path, tmp_path):
    torch.save(large(), tmp_path / "first.pt")
    with zipfile.ZipFile(tmp_path / "first.pt") as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name), zipfile.ZIP_DEFLATED, 1)
    assert_same(ckptkit.load(path), large())
    flip_bit(path, 100_000)
    with pytest.raises(CorruptCheckpointError):
        ckptkit.load(path)


def test_the_safetensors_ending(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"w": torch.ones(2)}, path)
    assert_same(ckptkit.load(path), {"w": torch.ones(2)})
    assert ckptkit.load(path, "meta")["w"].is_meta
    with pytest.warns(CheckpointWarning, match="another ending"):
        ckptkit.save([1], path)
    assert ckptkit.load(path) == [1]


def test_skip_data(path):
    with torch.serialization.skip_data():
        ckptkit.save(large(), path)
    assert torch.load(path)["a"].shape == (5_000_001,)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_reader_sees_whole_versions_and_the_path_never_goes_away(path, mmap):
    ckptkit.save([torch.zeros(50_000), torch.zeros(50_000)], path)

    def write():
        for version in range(1, 101):
            ckptkit.save([torch.full((50_000,), version * 1.0) for _ in range(2)], path, backups=1)

    writer = threading.Thread(target=write)
    writer.start()
    seen = set()
    while writer.is_alive():
        values = torch.cat(ckptkit.load(path, mmap=mmap)).unique().tolist()
        assert len(values) == 1
        seen.update(values)
    writer.join()
    assert len(seen) > 1


def test_a_file_that_torch_save_rewrites_during_the_load_is_read_again(path):
    def version(value):
        return [torch.full((100_000,), value) for _ in range(2)]

    torch.save(version(1), path)
    os.utime(path, (0, 0))
    rewrites = [2]

    def rewrite_after_first_tensor(storage, location):
        if rewrites:
            torch.save(version(rewrites.pop()), path)
        return storage

    assert_same(ckptkit.load(path, rewrite_after_first_tensor), version(2))


STALL_MID_SAVE = """
    import sys, torch, ckptkit
    from ckptkit.storage.files import FileWriter
    write_block = FileWriter.write_block
    def stall(self, offset, data):
        write_block(self, offset, data)
        print("writing", flush=True)
        sys.stdin.read()
    FileWriter.write_block = stall
    ckptkit.save(torch.ones(100), sys.argv[1])
"""


def test_only_a_dead_writers_temporary_file_is_cleared(path):
    ckptkit.save("old", path)
    with start_python(STALL_MID_SAVE, path) as process:
        process.stdout.readline()
        ckptkit.save("other", path.parent / "other.pt")
        (unfinished,) = path.parent.glob(".*")
        process.send_signal(signal.SIGKILL)
    assert ckptkit.load(path) == "old"
    from_another_host = unfinished.with_name(".model.pt.ckptkit-00000000-1-00000000.tmp")
    from_another_host.write_bytes(b"x")
    ckptkit.save("other", path.parent / "other.pt")
    assert list(path.parent.glob(".*")) == [from_another_host]


def test_a_real_ctrl_c_at_any_moment_leaves_a_whole_file_and_no_litter(path):
    run_python(
        """
        import os, random, signal, sys, time, torch, ckptkit
        path, interrupted = sys.argv[1], 0
        obj = [torch.ones(100_000) for _ in range(100)]
        ckptkit.save(obj, path)
        started = time.monotonic()
        ckptkit.save(obj, path)
        duration = time.monotonic() - started
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for attempt in range(30):
            try:
                signal.setitimer(signal.ITIMER_REAL, duration * (attempt + 1) / 60)
                ckptkit.save(obj, path)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupted += 1
            assert os.listdir(os.path.dirname(path)) == ["model.pt"]
            assert ckptkit.verify(path).ok
        assert interrupted
        """,
        path,
    )


def test_a_ctrl_c_that_lands_while_the_threads_are_dismissed_does_not_hang(path, monkeypatch):
    def interrupted(self):
        raise KeyboardInterrupt

    monkeypatch.setattr("ckptkit.storage.streams._BlockStream.dismiss_threads", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ckptkit.save(torch.ones(5_000_000), path)
    assert not os.listdir(path.parent)
