"""The commands and `load_weights` on one node's directory."""

import json
import shutil

import pytest

import ckptkit
from ckptkit import CheckpointManager, NoCheckpointError
from tests.nodes import Cluster, flip_bit, new_state
from tests.ranks import on_ranks
from tests.support import assert_same, command

pytestmark = pytest.mark.filterwarnings("ignore:.*saved on 2 ranks:ckptkit.CheckpointWarning")


def save_runs(rank, root):
    Cluster(root / "sharded", "fsdp2").train("ab", 2)
    Cluster(root / "tool", "files").train("ab", 1)
    state = {"model": new_state("ddp")["model"], "moments": new_state("fsdp2")["model"]}
    with Cluster(root / "mixed", "ddp").manager("ab") as manager:
        manager.save(1, state)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    on_ranks(2, save_runs, root := tmp_path_factory.mktemp("nodes"))
    return root


@pytest.mark.parametrize("node", ["a", "b"])
def test_verify_and_ls_judge_the_part_and_say_that_it_is_one(saved, tmp_path, node):
    directory, mirror = shutil.copytree(saved / "sharded" / node, tmp_path / node), str(saved / "sharded/mirror")
    status, output, _ = command("verify", directory)
    assert status == 0 and "This is one node's part of step 2" in output and mirror in output
    assert "part" not in command("verify", mirror)[1].replace(mirror, "")
    assert [each["marks"] for each in json.loads(command("ls", directory, "--json")[1])["checkpoints"]] == [
        ["part"]
    ] * 2
    assert f"ckptkit ls {mirror}" in command("ls", directory)[1]

    own = f"model-rank-0000{'ab'.index(node)}.safetensors"
    flip_bit(directory / "step-00000002" / own)
    (directory / "step-00000001" / own).unlink()
    assert [[each.file for each in item.problems] for item in ckptkit.verify(directory).items] == [[own]] * 2
    assert command("repair", directory, mirror)[0] == 0 and ckptkit.verify(directory).ok
    assert sorted(each.name for each in directory.glob("step-00000001/model-rank-*")) == [own]

    (directory / "step-00000002/.part").write_text('{"files": ["another"], "mirror": ""}')
    assert [item.status for item in ckptkit.verify(directory).items] == ["ok", "damaged"]


def test_what_needs_another_nodes_files_names_the_mirror(saved, tmp_path):
    directory, mirror = saved / "sharded/a", str(saved / "sharded/mirror")
    with pytest.raises(NoCheckpointError, match=f"lies on another node.*{mirror}"):
        ckptkit.load_weights(directory)
    with pytest.raises(NoCheckpointError, match=f"lies on another node.*{mirror}"):
        CheckpointManager(directory).load()
    for arguments in (("export", directory, tmp_path / "model.safetensors"), ("copy", directory, tmp_path / "copy")):
        status, _, errors = command(*arguments)
        assert status == 2 and mirror in errors
    status, _, errors = command("export", saved / "tool/a", tmp_path / "model.safetensors", "--key=tool.rank1.pt.model")
    assert status == 2 and str(saved / "tool/mirror") in errors
    assert not list(tmp_path.rglob("*.safetensors")) and not list(saved.rglob(".damaged"))


@pytest.mark.parametrize("node", ["a", "b"])
def test_a_part_that_has_the_weights_gives_them(saved, tmp_path, node):
    directory, expected = saved / "mixed" / node, dict(ckptkit.load_weights(saved / "mixed/mirror"))
    assert (directory / "step-00000001/.part").exists()
    assert_same(dict(ckptkit.load_weights(directory)), expected)
    assert command("export", directory, tmp_path / "model.safetensors")[0] == 0
    assert_same(
        dict(sorted(ckptkit.load_weights(tmp_path / "model.safetensors").items())), dict(sorted(expected.items()))
    )
