"""SIGKILL at random moments, and a real file system that fills up and loses power."""

import errno
import itertools
import logging
import random
import shutil
import time
import warnings
from contextlib import ExitStack

import pytest
import torch

import ckptkit
from ckptkit import CheckpointManager, Last
from tests import s3_server
from tests.places import Place
from tests.proofs import ext4
from tests.proofs.scenarios import quietly
from tests.ranks import fork_server
from tests.support import step_dirs


def state_of(step, size=3_000_000):
    return {"model": {"w": torch.full((size,), float(step))}, "step": step}


def step_in(loaded):
    assert loaded["model"]["w"].min() == loaded["model"]["w"].max() == loaded["step"]
    return loaded["step"]


def save_for_ever(root, options, method, pipe):
    torch.set_num_threads(1)
    place, state = Place(root, options), state_of(0)
    manager = place.manager(keep=Last(1))
    manager.restore(state)
    for step in itertools.count(state["step"] + 1):
        if method == "drop-in":
            place.save(state_of(step), "model.pt", backups=1)
        else:
            saved = getattr(manager, method)(step, state_of(step))
            method == "save" or saved.result()
        pipe.send(step)


@pytest.mark.parametrize("method", ["save", "save_async", "drop-in"])
@pytest.mark.parametrize("place", ["disk", pytest.param("s3", marks=pytest.mark.s3)], indirect=True)
def test_sigkill_loses_no_acknowledged_save(place, method, torture, tally):
    chance, context, kills = random.Random(method), fork_server(), 100 if torture else 5 if place.is_local else 1
    for _ in range(kills):
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=save_for_ever, args=(place.root, place.options, method, sender))
        process.start()
        sender.close()
        acknowledged, started = receiver.recv(), time.monotonic()
        acknowledged = receiver.recv()
        time.sleep(chance.uniform(0, 2) * (time.monotonic() - started))
        process.kill()
        process.join()
        with pytest.raises(EOFError):
            while True:
                acknowledged = receiver.recv()
        loaded = place.load("model.pt") if method == "drop-in" else place.manager().load()
        assert step_in(loaded) in (acknowledged, acknowledged + 1)
        assert method == "drop-in" or place.verify().ok
    place.manager(keep=Last(1)).save(10**6, {})
    place.save(1, "model.pt", backups=1)
    # On a store, each save of a step whose folder a killed save holds has opened another round.
    assert [name[: None if place.is_local else 13] for name in place.steps()] == ["step-01000000"]
    assert not [name for name in place.fs.find(place.root) if ".tmp" in name]
    tally("processes killed", kills)


def mirror_for_ever(directory, mirror, options, pipe):
    """Sends each step that has reached the mirror."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", ckptkit.CheckpointWarning)
    logger = logging.getLogger("ckptkit")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: record.msg.startswith("mirrored") and pipe.send(record.args[0]))
    manager, state = CheckpointManager(directory, keep=Last(1), mirror=mirror, storage_options=options), state_of(0)
    for step in manager.steps(state, 10**6, every=1):
        assert step_in(state) == step - 1
        state.update(state_of(step))


@pytest.mark.parametrize("place", ["disk", pytest.param("s3", marks=pytest.mark.s3)], indirect=True)
def test_machines_that_are_killed_lose_their_disks_and_come_back_stale(
    place, tmp_path_factory, request, torture, tally
):
    chance, context, kills = random.Random(0), fork_server(), 100 if torture else 6
    machines, options = [tmp_path_factory.mktemp("machine") / "run" for _ in range(2)], place.options
    if not place.is_local:
        proxy = request.getfixturevalue("proxy")
        proxy.fault, options = lambda _: "503" if chance.random() < 0.02 else None, s3_server.options(proxy.port)
    for _ in range(kills):
        directory, (receiver, sender) = chance.choice(machines), context.Pipe(duplex=False)
        process = context.Process(target=mirror_for_ever, args=(directory, place / "run", options, sender))
        process.start()
        sender.close()
        mirrored, started = [receiver.recv()], time.monotonic()
        mirrored.append(receiver.recv())
        time.sleep(chance.uniform(0, 2) * (time.monotonic() - started))
        if is_disk_lost := chance.random() < 0.5:  # first under the living process
            shutil.rmtree(directory, ignore_errors=True)
            time.sleep(chance.uniform(0, 0.1))
        process.kill()
        process.join()
        if is_disk_lost:
            shutil.rmtree(directory, ignore_errors=True)
        with pytest.raises(EOFError):
            while True:
                mirrored.append(receiver.recv())
        assert place.verify().ok
        for each in machines:
            with quietly():
                loaded = CheckpointManager(each, mirror=place / "run", storage_options=place.options).load()
            assert step_in(loaded) >= max(mirrored)
    tally("machines killed beside a mirror", kills)


@pytest.fixture
def image(tmp_path):
    """The image, and where it is mounted."""
    with ExitStack() as stack:
        try:
            path = ext4.make_image(tmp_path / "disk.img", 64)
            directory = stack.enter_context(ext4.mounted(path))
        except ext4.NotAllowedError as error:
            pytest.skip(f"no loop device: {error}")
        yield path, directory


def test_ext4_copied_right_after_a_save_returns(image, torture, tally):
    path, directory = image
    cuts = 100 if torture else 3
    with CheckpointManager(directory / "a/run", keep=Last(1)) as manager:
        for step in range(1, cuts + 1):
            size = 2_500_000 if step % 2 else 1000  # with direct I/O and without
            if step % 3:
                manager.save(step, state_of(step, size))
            else:
                ckptkit.save(state_of(step, size), directory / "model.pt", backups=1)
            (directory / "unsynced").write_text(str(step))
            with ext4.after_a_power_cut(path) as copy, CheckpointManager(copy / "a/run") as survivor:
                assert step_in(survivor.load() if step % 3 else ckptkit.load(copy / "model.pt")) == step
                assert not (copy / "unsynced").exists() or (copy / "unsynced").read_text() != str(step), "no real cut"
                survivor.save(step + 1, {})
                assert ckptkit.verify(copy / "a/run").ok
    tally("power cuts on a real ext4", cuts)


def test_ext4_filled_up(image, monkeypatch, torture, tally):
    directory = image[1]
    monkeypatch.setattr(type(Place(str(directory)).storage), "free_space", lambda *arguments, **options: None)
    with CheckpointManager(directory / "run", keep=Last(1)) as manager:
        acknowledged, failures = manager.save(1, state_of(1, 9000)).step, 0
        ckptkit.save(state_of(1, 9000), directory / "model.pt")
        with open(directory / "filler", "wb", buffering=0) as filler:
            with pytest.raises(OSError, match="No space"):
                while True:
                    filler.write(bytes(4096))
            with pytest.raises(OSError, match="No space"):
                ckptkit.save(state_of(2, 900_000), directory / "model.pt")
            while acknowledged == 1:  # room comes back a block at a time, so each write gets its turn to fail
                try:
                    acknowledged = manager.save(2, state_of(2, 9000)).step
                except OSError as error:
                    assert error.errno == errno.ENOSPC and step_dirs(directory / "run") == ["step-00000001"]
                    failures += 1
                assert step_in(manager.load()) == acknowledged
                filler.seek(filler.truncate(filler.tell() - 4096))
    assert failures > 10 and step_in(ckptkit.load(directory / "model.pt")) == 1
    tally("saves on a full ext4", failures)
