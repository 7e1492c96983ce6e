"""Nodes with no shared disk: what each disk holds, and what each kind of loss costs."""

import errno
import shutil
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import ckptkit
from ckptkit import CheckpointManager, CorruptCheckpointError, DirectoryInUseError, Last, RankError
from ckptkit.run import copier
from ckptkit.storage.local import LocalStorage
from tests import s3_server
from tests.nodes import (
    Cluster,
    ahead_of_the_mirror,
    expecting,
    files_in,
    flip_bit,
    listed_files,
    new_state,
    steps_in,
    to_save,
    together,
    train_step,
    values,
    watching,
)
from tests.ranks import on_ranks
from tests.support import assert_same, command
from tests.test_ranks import torchrun

LOST = "step 4, 3 had not reached the mirror.*using step 2 instead"
SURVIVE_ALONE = ("ddp", "hsdp", "trainable-ddp")


def test_without_a_mirror_it_raises_at_once(run):
    with pytest.raises(ValueError, match="shared=False needs a mirror"):
        CheckpointManager(run, shared=False)
    with pytest.raises(TypeError, match="shared must be True or False"):
        CheckpointManager(run, shared="no", mirror=run.with_name("mirror"))
    assert not run.exists()


def losing_nodes(rank, root, kind, nodes):
    behind, unbroken = ahead_of_the_mirror(root, kind, nodes)
    same, opened = behind.copy("same"), []
    with watching("open", opened.append):
        assert same.train(nodes, 6, seed=2) == (4, unbroken)
    downloaded = [path for path in opened if str(same.mirror) in path and path.endswith((".safetensors", ".pt"))]
    assert kind == "files" or not downloaded
    assert [steps_in(same.root / name) for name in ("a", "b")] == [[4, 5, 6]] * 2
    assert ckptkit.verify(same.mirror).resume_from.step == 6

    assert behind.copy("swapped").train(nodes[::-1], 6, seed=2) == (4, unbroken)
    assert behind.copy("mixed").train(nodes[1:] + nodes[0], 6, seed=2) == (4, unbroken)
    for lost in "ab":
        replaced = behind.copy(f"without-{lost}", without=[lost])
        with expecting(LOST) as warned:
            assert replaced.train(nodes, 6, seed=2) == (4 if kind in SURVIVE_ALONE else 2, unbroken)
        assert bool(warned) == (kind not in SURVIVE_ALONE)
        for name in ("a", "b", "mirror"):
            assert ckptkit.verify(replaced.root / name).ok and min(steps_in(replaced.root / name)) >= 2
        assert len(steps_in(replaced.root / "a")) <= 3 >= len(steps_in(replaced.root / "b"))
    assert behind.copy("new", without=["a", "b"]).train(nodes, 6, seed=2) == (2, unbroken)


def scored_through_the_mirror(rank, root):
    cluster = Cluster(root, "fsdp2", keep=[Last(1), ckptkit.Best("score", "min")])
    evaluator = CheckpointManager(cluster.mirror)
    followed = evaluator.follow("eval") if rank == 0 else ()
    cluster.train("ab", 5)
    scored = []
    with together():
        for checkpoint in followed:
            assert ckptkit.load_weights(checkpoint)["0.weight"].shape == (16, 8)
            evaluator.add_metrics(checkpoint, {"score": abs(checkpoint.step - 2)})
            scored.append(checkpoint.step)
        assert rank or sorted(scored) == [1, 2, 3, 4, 5]
    assert cluster.train("ba", 6, seed=1)[0] == 5
    assert evaluator.best("score", "min").step == 2
    for name in ("a", "b", "mirror"):
        assert {2, 6} <= set(steps_in(root / name))
    assert steps_in(cluster.mirror) == [2, 6]


@pytest.mark.slow
def test_a_follower_of_the_mirror_scores_what_the_nodes_save(tmp_path):
    on_ranks(2, scored_through_the_mirror, tmp_path)


def test_fsdp2_goes_on_exactly_after_each_loss_of_nodes(tmp_path):
    on_ranks(2, losing_nodes, tmp_path, "fsdp2", "ab")


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind, nodes",
    [("ddp", "aabb"), ("hsdp", "aabb"), ("trainable-ddp", "ab"), ("trainable-fsdp2", "aab"), ("files", "aab")],
)
def test_a_job_goes_on_exactly_after_each_loss_of_nodes(tmp_path, kind, nodes):
    on_ranks(len(nodes), losing_nodes, tmp_path, kind, nodes)


def faulty_disks(rank, root, kind):
    behind, unbroken = ahead_of_the_mirror(root, kind, "ab")
    is_replicated, newest = kind == "ddp", "step-00000004"

    for node, number in (("a", 0), ("b", 1)):
        flipped = behind.copy(f"flipped-{node}")
        name = "model.safetensors" if is_replicated else f"model-rank-0000{number}.safetensors"
        with together() as is_first:
            if is_first:
                flip_bit(flipped.root / node / newest / name)
        with expecting("is damaged"):
            assert flipped.train("ab", 6, seed=2) == (4 if is_replicated else 3, unbroken)
        assert ckptkit.verify(flipped.root / node).ok == is_replicated

    for node in "ab":
        other = Cluster(root / f"other-{node}", kind)
        other.train("ab", 5, seed=7)
        recycled = behind.copy(f"recycled-{node}", without=[node])
        with together() as is_first:
            if is_first:
                shutil.copytree(other.root / node, recycled.root / node)
        with expecting("holds checkpoints of another run", LOST) as warned:
            assert recycled.train("ab", 6, seed=2) == (4 if is_replicated else 2, unbroken)
        assert any("another run" in each for each in warned) == (rank == 0)
        for step in (3, 4, 5):
            name = f"step-0000000{step}/manifest.json"
            assert (recycled.root / node / name).read_bytes() == (other.root / node / name).read_bytes()
    with pytest.raises(DirectoryInUseError, match="hold different runs"):
        behind.copy("wrong-mirror").train("ab", 6, mirror=other.mirror)

    # The run was rolled back from step 9, and one node has missed that.
    old_line = behind.copy("old-line")
    old_line.train("ab", 9, seed=2)
    stale = old_line.copy("stale")
    with together(), old_line.manager("ab") as manager:
        manager.restore(state := new_state(kind), 7)
        train_step(state)
        train_step(state)
        manager.save(8, state)
        rolled_back = values(state)
    for node in "ab":
        returned = old_line.copy(f"returned-{node}", without=[node])
        with together() as is_first:
            if is_first:
                shutil.copytree(stale.root / node, returned.root / node)
        with expecting("had not reached the mirror"):
            assert returned.train("ab", 8, seed=3) == (8, rolled_back)
            assert returned.train("ab", 10, seed=3)[0] == 8


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_a_disk_with_a_flipped_bit_another_run_or_an_old_line(tmp_path, kind):
    on_ranks(2, faulty_disks, tmp_path, kind)


def what_disks_hold(rank, root):
    cluster, uploaded = (
        Cluster(root / "sharded", "fsdp2", extras=lambda folder: open(f"{folder}/note", "w").close()),
        [],
    )
    with watching("create", lambda path: uploaded.append(path) if str(cluster.mirror) in path else None):
        cluster.train("ab", 1)
    own = {f"{role}-rank-0000{rank}.safetensors" for role in ("model", "state")}
    common = {"manifest.json", "model-replicated.safetensors", "state.safetensors", "state.json", "extras"}
    folder = cluster.directory("ab") / "step-00000001"
    assert files_in(folder) == own | common | {"state-rank-00001.json"}
    dist.all_gather_object(everyones := [None, None], [path.rpartition("/")[2] for path in uploaded])
    assert own <= set(everyones[rank])
    assert sorted(name for each in everyones for name in each if name in listed_files(folder)) == sorted(
        listed_files(folder)
    )

    with pytest.raises(CorruptCheckpointError, match=r"step 1 had not reached the mirror.*Bring the missing node back"):
        cluster.copy("nothing-whole", without=["a", "mirror"]).train("ab", 2)

    replicated = Cluster(root / "replicated", "ddp")
    _, expected = replicated.train("ab", 1)
    assert files_in(replicated.root / "a/step-00000001") == files_in(replicated.root / "b/step-00000001")
    assert not list(replicated.root.rglob(".part")) and not list(replicated.root.rglob(".probe*"))
    assert Cluster(root / "shared-after-all", "ddp").train("aa", 1)[1] == expected
    with pytest.raises(RankError, match="must use the same mirror"):
        (root / f"own-{rank}").mkdir()
        with pytest.MonkeyPatch.context() as patch:
            real = LocalStorage.open
            hidden = lambda self, path, **named: real(self, path.replace("unshared", "own-1"), **named)  # noqa: E731
            patch.setattr(LocalStorage, "open", hidden if rank else real)
            replicated.manager("cd", mirror=root / "unshared", timeout=1).restore({})


def test_each_disk_holds_its_part_and_each_file_is_uploaded_once(tmp_path):
    on_ranks(2, what_disks_hold, tmp_path)


def full_disk(rank, root):
    cluster, state = Cluster(root, "fsdp2", keep=Last(1)), new_state("fsdp2")

    def fill_up(path):
        if rank and path.endswith(failing) and str(cluster.mirror) not in path:
            raise OSError(errno.ENOSPC, "No space left on device", path)

    with cluster.manager("ab") as manager:
        manager.save(1, state)
        for failing in (".safetensors", ".part", "manifest.json"):  # noqa: B007
            with watching("create", fill_up), pytest.raises(OSError, match=r"rank 1: .*No space left"):
                manager.save(2, state)
            dist.barrier()
            assert [each.name for each in cluster.directory("ab").glob("step-*")] == ["step-00000001"]
        with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match=r"rank 1: .*needs .* 0 are free"):
            patch.setattr(LocalStorage, "free_space", lambda *_, **__: 0 if rank else None)
            manager.save(2, state)

        rank = 1 - rank  # the other disk has committed by the time that rank 0's fails
        with watching("create", fill_up), pytest.raises(OSError, match=r"rank 0: .*No space left"):
            manager.save(2, state)
        assert steps_in(root / "a") == [1] and steps_in(root / "b") == [1, 2]
        train_step(state)
        manager.save(2, state)
        expected = values(state)
    assert steps_in(root / "b").count(2) == 1
    assert cluster.train("ba", 2, seed=1) == (2, expected)


def test_a_full_disk_fails_the_save_on_all_nodes_and_costs_no_checkpoint(tmp_path):
    on_ranks(2, full_disk, tmp_path)


def lagging_mirror(rank, root):
    cluster, state = Cluster(root / "slow", "fsdp2", keep=Last(1)), new_state("fsdp2")
    copier.LONGEST_RETRY = 0.2
    has_begun, may_go_on = threading.Event(), threading.Event()

    def hold_up(path):
        if rank and str(cluster.mirror) in path:
            has_begun.set()
            assert may_go_on.wait(30)

    with (
        watching("create", hold_up),
        cluster.manager("ab", mirror=ckptkit.Mirror(cluster.mirror, keep=Last(3))) as manager,
    ):
        manager.save(1, state)
        assert not rank or has_begun.wait(30)
        for step in range(2, 8):
            manager.save(step, state)
        assert steps_in(cluster.directory("ab")) == [1, 7] and not steps_in(cluster.mirror)
        dist.barrier()
        may_go_on.set()
    assert steps_in(cluster.mirror) == [1, 7] and ckptkit.verify(cluster.mirror).ok

    cluster, is_down = Cluster(root / "down", "fsdp2", keep=[Last(1), ckptkit.Best("loss", "min")]), True

    def fail(path):
        if is_down and str(cluster.mirror) in path:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")

    with expecting("mirror .* is failing"), watching("create", fail):
        with cluster.manager("ab") as manager:
            for step in range(1, 8):
                manager.save(step, state, metrics={"loss": abs(step - 3)})
            assert steps_in(cluster.directory("ab")) == [3, 7]
            dist.barrier()
            is_down = False
            while steps_in(cluster.mirror) != [3, 7]:  # with no further call
                time.sleep(0.05)
        manager, is_down = cluster.manager("ab"), True
        manager.save(8, state)
        with pytest.raises(OSError, match="Connection refused"):
            manager.close()


def test_a_slow_node_or_an_outage_delays_the_mirror_and_fills_no_disk(tmp_path):
    on_ranks(2, lagging_mirror, tmp_path)


def best_and_pinned(rank, root):
    cluster, state = Cluster(root / "first", "ddp", keep=[Last(1), ckptkit.Best("loss", "min")]), new_state("ddp")
    with cluster.manager("ab") as manager:
        for step in range(1, 6):
            manager.save(step, state, metrics={"loss": abs(step - 3)})
            if step == 1 and rank == 0:
                manager.pin(1)
    replaced = cluster.copy("replaced", without=["a", "mirror"])
    replaced.train("ab", 6)
    assert {1, 3, 6} <= set(steps_in(replaced.mirror)) <= {1, 3, 5, 6}
    with together(), replaced.copy("named", without=["a", "mirror"]).manager("ab") as manager:
        assert manager.restore(state, 3).metrics == {"loss": 0}
        assert manager.load(1)["model"].keys() == state["model"].module.state_dict().keys()


def test_the_best_and_the_pinned_reach_the_mirror_from_a_node_that_is_not_rank_0s(tmp_path):
    on_ranks(2, best_and_pinned, tmp_path)


def roll_back_and_lose_a_node(rank, root):
    cluster, state = Cluster(root / "first", "fsdp2", keep=None), new_state("fsdp2")
    cluster.train("ab", 4)
    earlier = cluster.copy("earlier")
    with cluster.manager("ab") as manager:
        manager.restore(state, 2)
        manager.save(3, state)
    behind = cluster.copy("behind", without=["mirror", "b"])
    with together() as is_first:
        if is_first:
            shutil.copytree(earlier.mirror, behind.mirror)
    with expecting("step 3 had not reached the mirror") as warned:
        assert behind.train("ab", 3)[0] == 2
    assert warned and behind.train("ab", 4)[0] == 3


@pytest.mark.slow
def test_a_roll_back_holds_though_its_checkpoints_went_with_a_node(tmp_path):
    on_ranks(2, roll_back_and_lose_a_node, tmp_path)


def join_after_the_best(rank, root):
    cluster, state = Cluster(root, "ddp", keep=[Last(1), ckptkit.Best("loss", "min")]), new_state("ddp")
    for nodes, total in (("ab", 2), ("ac", 4)):
        with together(), cluster.manager(nodes) as manager:
            for step in manager.steps(state, total):
                manager.request_save({"loss": step})


@pytest.mark.slow
def test_a_node_that_came_late_knows_that_it_lacks_the_best(tmp_path):
    on_ranks(2, join_after_the_best, tmp_path)
    status, _, errors = command("export", tmp_path / "c", tmp_path / "out", "--best")
    assert status == 2 and f"best loss is step 1, which lies in {tmp_path / 'mirror'}" in errors
    assert command("export", tmp_path / "c", tmp_path / "out")[0] == 0


def first_job(rank, root):
    ahead_of_the_mirror(root, "fsdp2", "ab")


def resized_job(rank, root, nodes):
    cluster, state = Cluster(root / "behind", "fsdp2").copy(nodes), new_state("fsdp2", 5)
    with expecting("was saved on 2 ranks", LOST), cluster.manager(nodes) as manager:
        step = manager.restore(state).step
        weights = {name: each.full_tensor() for name, each in state["model"].named_parameters()}
        manager.save(step + 1, state)
    return step, weights, steps_in(cluster.mirror)[-1]


@pytest.mark.slow
def test_fsdp2_resumes_on_more_nodes_and_on_fewer(tmp_path):
    on_ranks(2, first_job, tmp_path)
    for nodes, step, source in (("cba", 4, "first"), ("b", 2, "earlier")):
        expected = ckptkit.load_weights(tmp_path / source / "mirror")
        for restored, weights, mirrored in on_ranks(len(nodes), resized_job, tmp_path, nodes):
            assert (restored, mirrored) == (step, step + 1)
            assert all(torch.equal(each, expected[name]) for name, each in weights.items())


def clashing_files(rank, root):
    def save(folder):
        with open(f"{folder}/config.json", "w") as file:
            file.write(str(rank))

    with Cluster(root, "files").manager("ab") as manager:
        with pytest.raises(ckptkit.UnsupportedStateError, match=r"different bytes as files/tool/config\.json"):
            manager.save(1, {"tool": ckptkit.Files(save, print)})
        manager.save(1, to_save("files", new_state("files")))


def test_a_tools_file_with_other_bytes_on_each_node_fails_the_save(tmp_path):
    on_ranks(2, clashing_files, tmp_path)


def notice_on_one_node(rank, root):
    _, unbroken = Cluster(root / "unbroken", "fsdp2").train("ab", 6)
    cluster, state = Cluster(root / "stopped", "fsdp2"), new_state("fsdp2")
    with pytest.raises(ckptkit.Preempted):
        for step in cluster.manager("ab").steps(state, 6, every=100):
            train_step(state)
            if (rank, step) == (1, 2):
                signal.raise_signal(signal.SIGTERM)
    assert steps_in(cluster.mirror) == [step] == [3]
    assert cluster.train("cd", 6, seed=1) == (3, unbroken)


@pytest.mark.slow
def test_a_notice_on_one_node_saves_on_all_and_waits_for_the_mirror(tmp_path):
    on_ranks(2, notice_on_one_node, tmp_path)


@pytest.mark.slow
def test_torchrun_restarts_a_job_whose_node_dies_and_the_last_save_is_uploaded_at_the_exit(tmp_path):
    output = torchrun("--max-restarts=1", "-m", "tests.elastic_nodes_job", tmp_path)
    assert "attempt 1 resumes after step 2" in output and "same as uninterrupted" in output
    assert ckptkit.verify(tmp_path / "mirror").resume_from.step == 5


@pytest.mark.examples
def test_the_example_goes_on_from_the_mirror_on_new_nodes(tmp_path):
    assert "step 100" in torchrun("examples/nodes.py", tmp_path / "node-{rank}", tmp_path / "mirror")
    assert ckptkit.verify(tmp_path / "mirror").resume_from.step == 100
    assert "loss" not in torchrun("examples/nodes.py", tmp_path / "new-{rank}", tmp_path / "mirror")


def with_a_bucket(rank, root, kind, url, options):
    _, unbroken = Cluster(root / "unbroken", kind).train("ab", 9)
    cluster, state = Cluster(root / "job", kind, mirror=url, storage_options=options), new_state(kind, 1)
    cluster.train("ab", 2)
    manager = cluster.manager("ab", timeout=10, keep=Last(1))
    with expecting("mirror .* is failing"), pytest.raises(OSError), manager:
        for _ in manager.steps(to_save(kind, state), 7, every=1):
            (root / "outage").touch()
            train_step(state)
    with together() as is_first:
        assert steps_in(cluster.directory("ab"))[-1] == 7 and len(steps_in(cluster.directory("ab"))) <= 3
        if is_first:
            (root / "outage").unlink()
    assert cluster.train("ba", 8, seed=2)[0] == 7
    assert cluster.train("cb", 9, seed=3) == (8, unbroken)
    assert cluster.train("de", 9, seed=4) == (9, unbroken)


@pytest.mark.s3
@pytest.mark.parametrize("kind", ["fsdp2", "files"])
def test_a_bucket_that_was_down_catches_up_and_serves_other_nodes(tmp_path, bucket, proxy, kind):
    proxy.fault = lambda request: "503" if (tmp_path / "outage").exists() else None
    on_ranks(2, with_a_bucket, tmp_path, kind, bucket / "run", s3_server.options(proxy.port))
    assert bucket.verify().ok and bucket.verify().resume_from.step == 9


def zero_on_nodes(rank, root):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def build(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(800, 800), torch.nn.Linear(800, 800))
        return {"model": model, "optimizer": ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)}

    def moments(state):
        return [each["exp_avg"] for each in state["optimizer"].optim.state.values()]

    cluster, saved = Cluster(root / "first", "zero"), build(0)
    saved["model"](torch.ones(800)).sum().backward()
    saved["optimizer"].step()
    saved["optimizer"].zero_grad()
    with cluster.manager("ab") as manager:
        manager.save(1, saved)
    for nodes in ("ab", "ba"):
        with cluster.copy(nodes, without=["mirror"]).manager(nodes) as manager:
            manager.restore(restored := build(1))
        assert_same(moments(restored), moments(saved))
    with pytest.raises(CorruptCheckpointError, match="Bring the missing node back"):
        cluster.copy("alone", without=["b", "mirror"]).manager("ab").restore(build(1))


@pytest.mark.slow
def test_large_state_of_a_ranks_own_stays_on_its_node_and_reaches_another_through_the_mirror(tmp_path):
    on_ranks(2, zero_on_nodes, tmp_path)
