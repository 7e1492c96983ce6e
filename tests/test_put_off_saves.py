"""`steps` does not save while gradients are out of reach."""

import pytest
from torch.distributed.device_mesh import init_device_mesh

from ckptkit import CheckpointManager, CheckpointWarning
from tests.ranks import on_ranks
from tests.support import assert_same
from tests.test_parallel_resumes import backward, finish_step, parts, sharded


def put_saves_off(rank, run):
    """The sync and the optimizer's step come in every third step."""

    def saved_steps(name, total):
        state = sharded(0, init_device_mesh("cpu", (2,)))
        with CheckpointManager(run / name, keep=None) as manager:
            for step in manager.steps(state, total, every=4):
                state["model"].set_requires_gradient_sync(step % 3 == 0)
                (finish_step if step % 3 == 0 else backward)(state)
            return [each.step for each in manager.checkpoints()], parts(state)

    steps, whole = saved_steps("whole", 12)
    assert steps == [6, 9, 12]
    saved_steps("resumed", 6)
    assert_same(saved_steps("resumed", 12)[1], whole)
    with pytest.warns(CheckpointWarning, match="could not wait"):
        assert saved_steps("short", 5)[0] == [5]


def test_steps_puts_a_save_off_while_fsdp_holds_gradients(run):
    on_ranks(2, put_saves_off, run)
