"""Nodes with a disk each and one mirror, through any sequence of jobs and accidents.

What is whole is judged from the files alone, as the format describes them, and after every change to any of them.
"""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import random
import shutil
import signal
import threading
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
import xxhash

import ckptkit
from ckptkit import Best, CheckpointManager, CorruptCheckpointError, Last, RankError
from tests.nodes import flip_bit, together, watching
from tests.ranks import on_ranks

pytestmark = pytest.mark.slow

NODES = "abc"
KEEPS = [[Last(1)], [Last(2)], [Last(1), Best("loss", "min")]]
CHANGES = ("replace", "rename", "remove", "unlink", "rmdir")


class Found(NamedTuple):
    step: int
    mark: int
    loss: int
    is_whole: bool


def found_in(root, places):
    """By mark, the checkpoints that have a manifest in these places."""
    manifests, intact = {}, set()
    for path in (path for place in set(places) for path in (root / place).glob("step-*/manifest.json")):
        manifest = json.loads(path.read_bytes())["manifest"]
        manifests[mark := manifest["metrics"]["mark"]] = manifest
        for name, file in manifest["files"].items():
            with contextlib.suppress(FileNotFoundError):
                if xxhash.xxh3_64_hexdigest((path.parent / name).read_bytes()) == file["blocks"][0][:16]:
                    intact.add((mark, name))
    return {
        mark: Found(each["step"], mark, each["metrics"]["loss"], all((mark, name) in intact for name in each["files"]))
        for mark, each in manifests.items()
    }


def whole_in(root, places):
    return [each for each in found_in(root, places).values() if each.is_whole]


def furthest(found):
    return max((each.step for each in found), default=0)


def marked(mark, is_sharded):
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    weights = torch.full((4,), float(mark + (dist.get_rank() / 8 if is_sharded else 0)))
    if is_sharded:
        weights = DTensor.from_local(weights, DeviceMesh.from_group(dist.group.WORLD, "cpu"), [Shard(0)])
    return {"model": {"weights": weights}, "own": torch.tensor([mark, dist.get_rank()])}


def restore(manager, is_sharded, step=None):
    """The state and the checkpoint, once the one has proved to be what the other saved."""
    checkpoint = manager.restore(state := marked(0, is_sharded), step)
    expected = marked(checkpoint.metrics["mark"] if checkpoint else 0, is_sharded)
    local = [getattr(each["model"]["weights"], "_local_tensor", each["model"]["weights"]) for each in (state, expected)]
    assert torch.equal(*local) and torch.equal(state["own"], expected["own"])
    return state, checkpoint


def save(manager, state, step, mark, loss, root):
    """Each rank that sees the save return notes that in `root`."""
    fresh = marked(mark, hasattr(state["model"]["weights"], "_local_tensor"))
    state["model"]["weights"].copy_(fresh["model"]["weights"])
    state["own"].copy_(fresh["own"])
    manager.save(step, state, metrics={"mark": mark, "loss": loss})
    (root / "acknowledged" / str(mark)).touch()


def last_acknowledged(root):
    return max((int(each.name) for each in (root / "acknowledged").iterdir()), default=0)


@contextlib.contextmanager
def at_each_change(root, callback):
    """Call back after each renaming or removal below `root`, while no process makes another."""
    inside = threading.local()

    def counted(real):
        def change(path, *more, **named):
            if not str(path).startswith(f"{root}/") or getattr(inside, "is_set", False):
                return real(path, *more, **named)
            with open(root.with_suffix(".turn"), "w") as turn:
                fcntl.flock(turn, fcntl.LOCK_EX)
                real(path, *more, **named)
                inside.is_set = True
                try:
                    return callback()
                finally:
                    inside.is_set = False

        return change

    with pytest.MonkeyPatch.context() as patch:
        for name in CHANGES:
            patch.setattr(os, name, counted(getattr(os, name)))
        yield


def on_all_ranks(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


class World:
    """Every rank has one, and all draw the same random numbers."""

    def __init__(self, root, seed):
        self.root, self.chance, self.log = root, random.Random(seed), []
        self.marks, self.is_sharded = itertools.count(1), seed % 3 > 0
        self.in_doubt, self.spoiled, self.changes = set(), set(), 0
        (root / "acknowledged").mkdir(parents=True, exist_ok=True)
        self.nodes = self.new_nodes()
        self.job()

    def act(self):
        operations = [self.job, self.outage, self.kill] * 3 + [self.change_nodes] * 3 + [self.reorder] * 2
        self.chance.choice([*operations, self.lose_a_disk, self.damage, self.roll_back])()

    def new_nodes(self):
        return [self.chance.choice(NODES) for _ in range(dist.get_world_size() - 2)] + self.chance.sample(NODES, 2)

    def change_nodes(self):
        self.nodes = self.new_nodes()

    def reorder(self):
        self.chance.shuffle(self.nodes)

    def outage(self):
        self.job(has_outage=True)

    def kill(self):
        self.job(killed_at=self.chance.randrange(45), victim=self.chance.randrange(dist.get_world_size()))

    def roll_back(self):
        found = found_in(self.root, [*self.nodes, "mirror"]).values()
        steps = [each.step for each in found]
        if choices := sorted(each.step for each in found if each.is_whole and steps.count(each.step) == 1):
            self.job(goes_back_to=self.chance.choice(choices))

    def lose_a_disk(self):
        self.log.append(f"lose {(node := self.chance.choice(NODES))}")
        with together() as is_first:
            if is_first:
                shutil.rmtree(self.root / node, ignore_errors=True)

    def damage(self):
        folders = sorted((self.root / self.chance.choice(self.nodes)).glob("step-*/manifest.json"))
        if folders and folders[-1].parent not in self.spoiled:
            file = self.chance.choice(sorted(folders[-1].parent.glob("model*.safetensors")) or [None])
            self.log.append(f"damage {file}")
            self.spoiled.add(folders[-1].parent)
            is_removed = self.chance.random() < 0.5
            with together() as is_first:
                if is_first and file:
                    file.unlink() if is_removed else flip_bit(file)

    def job(self, *, has_outage=False, killed_at=None, victim=0, goes_back_to=None):
        """Run a job. A kill stops all nodes at one moment: what lay on the disks then takes their place afterwards."""
        chance, root, places = self.chance, self.root, [*self.nodes, "mirror"]
        saves = [
            (chance.choice([1, 1, 2, 5]), next(self.marks), chance.randrange(50)) for _ in range(chance.randint(1, 3))
        ]
        keep, frozen, faults, count = chance.choice(KEEPS), root.with_suffix(".killed"), [], itertools.count()
        self.log.append(f"job on {self.nodes}: {saves} {keep} {has_outage=} {killed_at=} {goes_back_to=}")
        with together():
            before, mirrored, earlier = found_in(root, places), whole_in(root, ["mirror"]), last_acknowledged(root)
        reached = furthest(each for each in before.values() if each.is_whole)

        def check():
            self.changes += 1
            mark = last_acknowledged(root)
            if mark > earlier and not any(each.mark >= mark for each in whole_in(root, self.nodes)):
                faults.append(f"promise 4: save {mark} returned, and the disks do not hold it")
            if goes_back_to is None and not self.in_doubt and furthest(whole_in(root, places)) < reached:
                faults.append("promise 1: the furthest checkpoint is gone")
            if next(count) == killed_at and dist.get_rank() == victim:
                with contextlib.suppress(shutil.Error):  # for files that are still being written
                    shutil.copytree(root, frozen)

        def cut_off(path):
            if is_down and path.startswith(str(root / "mirror")):
                raise ConnectionRefusedError(errno.ECONNREFUSED, "An outage")

        is_down = has_closed = False
        options = {"mirror": root / "mirror", "shared": False, "keep": keep, "timeout": 30}
        with at_each_change(root, check), watching("create", cut_off):
            try:
                with CheckpointManager(root / self.nodes[dist.get_rank()], **options) as manager:
                    state, restored = restore(manager, self.is_sharded, goes_back_to)
                    self.check_restore(restored, before, goes_back_to)
                    step, is_down = restored.step if restored else 0, has_outage
                    for stride, mark, loss in saves:
                        save(manager, state, step := step + stride, mark, loss, root)
                has_closed = True
            except CorruptCheckpointError:
                assert not any(each.is_whole for each in before.values()), "it cannot resume"
            except OSError as error:
                assert has_outage and "outage" in str(error), f"promise 4: nothing should stop it: {error}"
            dist.barrier()
            for thread in threading.enumerate():
                if thread.name == "ckptkit-mirror":
                    thread.join()
        assert not any(on_all_ranks(faults)), faults
        if has_closed and self.nodes.index(self.nodes[dist.get_rank()]) == dist.get_rank():  # it owns its disk
            assert saves[-1][1] in [each.mark for each in whole_in(root, ["mirror"])], "promise 3: the mirror lacks it"
        with together() as is_first:
            if is_first and frozen.exists():
                shutil.rmtree(root)
                frozen.rename(root)
        self.check_places(places, mirrored, keep)

    def check_restore(self, restored, before, goes_back_to):
        whole = [each for each in before.values() if each.is_whole]
        if restored is None:
            assert not any((self.root / "acknowledged" / str(mark)).exists() for mark in before), "promise 5"
        elif goes_back_to is None:
            certain = [(each.step, each.mark) for each in whole if each.mark not in self.in_doubt]
            is_best = (restored.step, restored.metrics["mark"]) >= max(certain, default=(0, 0))
            assert is_best, f"promise 2: it took {restored.metrics} of {whole}"
        else:
            self.in_doubt.update(range(next(self.marks)))
        # Damage makes a resume pass over a checkpoint, and a node that returns later may make it whole again.
        self.in_doubt.update(each.mark for each in before.values() if not each.is_whole and self.spoiled)

    def check_places(self, places, mirrored, keep):
        now = whole_in(self.root, ["mirror"])
        assert furthest(now) >= furthest(mirrored), "promise 1: the mirror has lost its furthest"
        if len(keep) > 1 and mirrored:
            assert min(each.loss for each in now) <= min(each.loss for each in mirrored), "promise 6"
        for place in (self.root / name for name in set(places) if any((self.root / name).glob("step-*/*.json"))):
            damaged = {Path(item.path) for item in ckptkit.verify(place).items if item.status == "damaged"}
            assert damaged <= self.spoiled, f"promise 4: there is damage in {damaged - self.spoiled}"
        dist.barrier()


def histories(rank, root, seeds, operations):
    os.fsync, changes = lambda fd: None, 0  # nothing here cuts the power
    warnings.simplefilter("ignore", ckptkit.CheckpointWarning)
    for seed in seeds:
        world = World(root / str(seed), seed)
        try:
            for _ in range(operations):
                world.act()
        except Exception as error:
            raise AssertionError(f"{error}\nwith seed {seed}, after:\n" + "\n".join(world.log[-10:])) from error
        changes += world.changes
    return changes


@pytest.mark.parametrize("size", [2, 3])
def test_the_promises_hold_on_nodes_after_every_operation(tmp_path, size, torture, tally):
    count, operations = 30 if torture else 3, 20
    for first in range(100 * size, 100 * size + count, 3):
        changes = on_ranks(size, histories, tmp_path, range(first, first + 3), operations)
        tally("changes to the disks of nodes, each followed by a look at what is whole", sum(changes))
    tally("operations on a run on nodes", count * operations)


def job_with_a_kill(rank, root, victim, moment):
    """Two saves, of which the second prunes the first, and their uploads. One node dies after so many changes."""
    os.fsync, count = lambda fd: None, itertools.count()
    warnings.simplefilter("ignore", ckptkit.CheckpointWarning)
    (root / "acknowledged").mkdir(parents=True, exist_ok=True)
    options = {"mirror": root / "mirror", "shared": False, "keep": Last(1)}
    with CheckpointManager(root / "ab"[rank], **options) as manager:
        save(manager, marked(0, True), 1, 1, 0, root)

    def die():
        if rank == victim and next(count) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    manager = CheckpointManager(root / "ab"[rank], timeout=1.5, **options)
    state, _ = restore(manager, True)
    with contextlib.suppress(RankError), at_each_change(root, die), manager:
        for step in (2, 3):
            save(manager, state, step, step, 0, root)
    return "survived"


def resume_each(rank, roots):
    os.fsync = lambda fd: None
    warnings.simplefilter("ignore", ckptkit.CheckpointWarning)
    for number, root in enumerate(roots):
        with together():
            acknowledged = last_acknowledged(root)
        directory = root / "ab"[(rank + number) % 2]
        with CheckpointManager(directory, mirror=root / "mirror", shared=False, keep=Last(1)) as manager:
            state, restored = restore(manager, True)
            assert restored.step >= acknowledged, root
            save(manager, state, 4, 4, 0, root)
        with together():
            assert [each.mark for each in whole_in(root, ["mirror"])] == [4], root
            assert ckptkit.verify(directory).ok and ckptkit.verify(root / "mirror").ok, root


@pytest.mark.parametrize("victim", [0, 1])
def test_a_node_that_is_killed_at_any_change_loses_no_acknowledged_save(tmp_path, victim, torture, tally):
    roots = []
    for moment in itertools.count(victim, 1 if torture else 11):
        roots.append(tmp_path / str(moment))
        if on_ranks(2, job_with_a_kill, roots[-1], victim, moment)[victim] == "survived":
            break
    assert len(roots) > 3
    on_ranks(2, resume_each, roots)
    tally("kills of one node", len(roots) - 1)
