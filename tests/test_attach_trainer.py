"""`attach` under Hugging Face's Trainer: killed, preempted, moved, rolled back and requeued."""

import json
import os
import shutil
import signal
from datetime import timedelta
from functools import partial
from operator import attrgetter
from pathlib import Path

import pytest
import torch

import ckptkit
from ckptkit import Best, Last
from tests import trainer_jobs
from tests.fixtures import DIRECTORY, framework
from tests.support import command, flip_bit, problems, step_dirs
from tests.trainer_jobs import job

slow = pytest.mark.slow
TERM = signal.SIGTERM
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}
BEST = {**EVALUATING, "metric_for_best_model": "score", "greater_is_better": False, "load_best_model_at_end": True}


@pytest.fixture
def train(launch, run):
    def train(directory=run, ranks=1, **settings):
        return launch(partial(job, **settings), ranks, directory)

    return train


def folders(directory):
    return sorted(step_dirs(directory), key=lambda name: (len(name), name))


def numbered(*steps):
    return [f"checkpoint-{step}" for step in steps]


@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_accumulation_steps": 2, "eval_strategy": "epoch"},
        pytest.param({"dataloader_num_workers": 2, "lora": True, **EVALUATING}, marks=slow),
        pytest.param({"data": "stream", "gradient_accumulation_steps": 2}, marks=slow),
        pytest.param({"ranks": 2, "eval_strategy": "epoch"}, marks=slow),
        pytest.param({"ranks": 2, "data": "stream"}, marks=slow),
        pytest.param({"ranks": 2, "data": "stream", "accelerator_config": {"dispatch_batches": False}}, marks=slow),
        pytest.param({"ranks": 3, "ddp_find_unused_parameters": False}, marks=slow),
        pytest.param({"train_sampling_strategy": "group_by_length", "attach": {"background": False}}, marks=slow),
    ],
    ids=str,
)
def test_kills_and_notices_in_and_between_epochs_change_no_bit(train, run, tmp_path, settings):
    expected = train(tmp_path / "unbroken", **settings)
    assert expected.steps == list(range(1, 13)) and not expected.warnings and not expected.error
    assert train(events={3: "kill"}, **settings) is None
    stopped = train(events={4: TERM}, **settings)
    assert stopped.steps[0] in (1, 3) and stopped.error.code == 128 + TERM
    assert train(events={7: "kill"}, **settings) is None
    assert train(events={9: "stop"}, **settings).steps[-1] == 9
    resumed = train(**settings)
    assert (resumed.steps, resumed.weights, resumed.warnings) == ([10, 11, 12], expected.weights, [])
    again = train(resume=True, **settings)
    assert (again.steps, again.weights, again.error) == ([], expected.weights, None)
    assert all(name.startswith("checkpoint-") for name in folders(run)) and command("verify", "--strict", run)[0] == 0


@pytest.mark.parametrize("data", ["fixed", pytest.param("fixed stream", marks=slow)])
def test_a_plain_trainer_and_attach_take_over_from_each_other(train, run, tmp_path, data):
    settings = {"data": data, "max_steps": 24 if data == "fixed" else 10, "save_total_limit": 2}
    expected = train(tmp_path / "plain", attach=False, **settings).weights
    assert train(attach=False, events={5: "kill"}, **settings) is None
    inode = os.stat(run / "checkpoint-4/model.safetensors").st_ino
    assert train(events={5: TERM}, **settings).steps == [5]
    assert folders(run) == numbered(4, 5) and os.stat(run / "checkpoint-4/model.safetensors").st_ino == inode
    assert train(attach=False, resume=True, events={9: "kill"}, **settings) is None
    resumed = train(**settings)
    assert (resumed.steps[0], resumed.weights, resumed.warnings) == (9, expected, [])


@slow
def test_a_kill_at_each_change_on_the_disk_leaves_only_whole_folders(train, tmp_path, torture, tally):
    settings = {"max_steps": 3, "save_steps": 1, "save_total_limit": 1, "attach": {"background": False}}
    expected = train(**settings).weights
    for count in range(0, 1000, 1 if torture else 4):
        directory = tmp_path / str(count)
        if train(directory, events={1: count}, **settings) is not None:
            break
        assert all(ckptkit.verify(each).items[0].status == "ok" for each in directory.glob("checkpoint-*"))
        resumed = train(directory, **settings)
        assert (resumed.error, resumed.warnings) == (None, []), count
        # A run that had saved its last step saves nothing more, and so does not prune.
        left = (
            folders(directory) if resumed.steps else sorted(each.name for each in directory.glob("checkpoint-*"))[-1:]
        )
        assert (resumed.weights, left) == (expected, numbered(3)), count
    assert count > 30
    tally("kills of an attached framework", count if torture else count // 4)


def test_damage_and_nan_are_passed_over_and_cost_no_good_checkpoint(train, run, tmp_path):
    expected = train(tmp_path / "unbroken").weights
    diverged = train(save_total_limit=2, events={5: "nan", 10: TERM})
    assert "has NaN" in diverged.warnings[0] and folders(run) == numbered(2, 4, 8, 10)
    flip_bit(run / "checkpoint-4/optimizer.pt", 300)
    resumed = train(save_total_limit=2, resume=str(run / "checkpoint-10"), events={3: TERM})
    assert resumed.steps == [3] and "checkpoint-4 is damaged" in resumed.warnings[0]
    assert folders(run) == ["_abandoned", *numbered(2, 3)], "a plain Trainer takes the highest number"
    assert train().weights == expected


def test_a_named_checkpoint_counts_once_and_nothing_is_written_over(train, run):
    first = train(events={8: TERM}, resume=True)
    kept = (run / "checkpoint-6/manifest.json").read_bytes()
    line = {"resume": str(run / "checkpoint-4"), "learning_rate": 0.02}
    assert train(events={6: TERM}, **line).steps == [5, 6]
    assert folders(run) == ["_abandoned", *numbered(2, 4, 6)] and "checkpoint-8" in folders(run / "_abandoned")
    assert (run / "checkpoint-6/manifest.json").read_bytes() != kept
    assert train(events={7: TERM}, **line).steps == [7]
    assert "already holds a run" in train(resume=False).error
    back = train(resume=str(run / "_abandoned/checkpoint-8"), max_steps=9)
    assert first.steps[-1] == 8 and back.steps == [9] and folders(run)[-2:] == numbered(8, 9)
    assert ckptkit.verify(run).resume_from.step == 9 and command("verify", "--strict", run)[0] == 0


@pytest.mark.parametrize("attach", [True, False])
def test_another_runs_checkpoint_starts_a_run_once(train, run, tmp_path, attach):
    expected = train(tmp_path / "other", attach=attach, data="fixed").weights
    line = {"resume": str(tmp_path / "other/checkpoint-4"), "data": "fixed"}
    assert train(events={7: TERM}, **line).steps == [5, 6, 7]
    resumed = train(**line)
    assert (resumed.steps[0], resumed.weights) == (8, expected)
    assert "already holds a run" in train(resume=str(tmp_path / "other/checkpoint-2")).error


@pytest.mark.parametrize("kind", ["disk", pytest.param("s3", marks=pytest.mark.s3)])
def test_a_new_machine_resumes_from_the_mirror_and_finds_the_best_model(train, run, tmp_path, request, kind):
    mirror, options = str(tmp_path / "mirror"), None
    if kind == "s3":
        bucket = request.getfixturevalue("bucket")
        mirror, options = f"{bucket.root}/run", bucket.options
    settings = {"losses": {4: 1.0, 8: 2.0}, "save_total_limit": 1, **BEST}
    expected = train(tmp_path / "unbroken", **settings)
    assert expected.best == str(tmp_path / "unbroken/checkpoint-4") and folders(tmp_path / "unbroken") == numbered(
        4, 12
    )
    settings["attach"] = {"mirror": mirror, "storage_options": options}
    assert train(tmp_path / "first", events={9: signal.SIGUSR1}, **settings).error.code == 128 + signal.SIGUSR1
    shutil.rmtree(tmp_path / "first")
    moved = train(**settings)
    assert (moved.steps, moved.weights, moved.warnings) == ([10, 11, 12], expected.weights, [])
    assert moved.best == str(run / "checkpoint-4") and folders(run) == numbered(4, 12)
    there = ckptkit.CheckpointManager(mirror, storage_options=options).checkpoints()
    assert [each.path.rpartition("/")[2] for each in there] == numbered(4, 12)
    finished = train(tmp_path / "third", **settings)
    assert (finished.steps, finished.weights) == ([], expected.weights)


@slow
def test_a_split_that_was_drawn_anew_is_refused(train, run):
    train(data="unseeded split", events={3: signal.SIGTERM})
    resumed = train(data="unseeded split")
    assert resumed.steps == [] and "random_split" in resumed.error and folders(run) == numbered(2, 3)


@slow
def test_nodes_with_no_shared_disk(train, run, tmp_path):
    settings = {"ranks": 2, "losses": {4: 1.0}, "save_total_limit": 1, **BEST}
    expected = train(tmp_path / "unbroken", **settings).weights
    settings |= {"attach": {"mirror": tmp_path / "mirror", "shared": False}, "save_on_each_node": True}
    assert train(nodes="ab", events={3: "kill"}, **settings) is None
    assert train(nodes="ba", events={5: TERM}, **settings).steps[0] == 3
    last = train(nodes="ca", events={8: TERM}, **settings).steps[-1]
    ended = train(nodes="de", **settings)
    assert (ended.steps[0], ended.weights, ended.warnings) == (last + 1, expected, [])
    assert (
        folders(tmp_path / "mirror") == numbered(4, 12) and command("verify", "--strict", tmp_path / "mirror")[0] == 0
    )
    assert train(nodes="ed", **settings).weights == expected


def with_a_large_tokenizer(model, settings, **arguments):
    class Tokenizer:
        def save_pretrained(self, folder):
            Path(folder, "tokenizer.json").write_text(json.dumps({"vocab": "a" * (9 << 20)}))

    return trainer_jobs.plain_trainer(model, settings, processing_class=Tokenizer(), **arguments)


@slow
@pytest.mark.parametrize("more", [{"make": with_a_large_tokenizer}, {"lora": True, "background": False}])
def test_replicas_lose_no_step_with_rank_0s_node(train, run, tmp_path, more):
    settings = {"ranks": 2, "max_steps": 6, "before": trainer_jobs.pass_on_no_weights, **more}
    attach = {"mirror": tmp_path / "mirror", "shared": False, "background": settings.pop("background", True)}
    expected = train(tmp_path / "unbroken", **settings).weights
    assert train(nodes="ab", events={5: "kill"}, attach=attach, **settings) is None
    assert command("export", run / "b", tmp_path / "out")[0] == 0
    shutil.rmtree(tmp_path / "mirror")
    resumed = train(nodes="cb", attach=attach, **settings)
    assert (resumed.error, resumed.steps, resumed.weights, resumed.warnings) == (None, [5, 6], expected, [])


def test_a_damaged_best_model_gives_way_to_the_next(train, run):
    settings = {"losses": {4: 1.0, 8: 2.0}, **BEST}
    train(events={9: TERM}, **settings)
    flip_bit(run / "checkpoint-4/model.safetensors")
    ended = train(**settings)
    assert ended.best == str(run / "checkpoint-8") and "takes its place" in ended.warnings[0]


@pytest.mark.parametrize("attach", [True, pytest.param(False, marks=slow)])
def test_a_best_model_without_its_optimizer_is_still_the_best(train, run, tmp_path, attach):
    settings = {"losses": {4: 1.0, 8: 2.0}, **BEST}
    train(events={9: "kill"}, attach=attach, **settings)
    os.remove(run / "checkpoint-4/optimizer.pt")
    assert train(**settings).best == str(run / "checkpoint-4")
    if attach:
        assert "checkpoint-4" in command("export", run, tmp_path / "out", "--best")[1]
        os.remove(run / "checkpoint-4/model.safetensors")
        assert "checkpoint-4 has a better eval_score" in command("export", run, tmp_path / "next", "--best")[2]


def test_changed_arguments_are_named_and_never_finish_a_run(train):
    train(max_steps=-1, num_train_epochs=1, events={7: TERM})
    assert "take the run for finished" in train(max_steps=-1, num_train_epochs=1, gradient_accumulation_steps=2).error
    changed = train(learning_rate=0.5, per_device_train_batch_size=1, resume="True")
    assert "learning_rate is 0.01 and not 0.5" in changed.warnings[0] and "2 examples" in changed.warnings[1]


def early_stopping():
    import transformers

    return [transformers.EarlyStoppingCallback(3)]


def test_early_stopping_counts_across_resumes_and_stays_stopped(train):
    settings = {"losses": {2: 1.0}, "callbacks": early_stopping, **BEST}
    assert train(events={5: TERM}, **settings).steps[-1] == 5
    stopped = train(**settings)
    again = train(**settings)
    assert (stopped.steps, again.steps, again.weights) == ([6, 7, 8], [], stopped.weights)


@pytest.mark.parametrize("guard", [False, True])
def test_a_best_rule_gets_its_evaluations_saved_or_raises(train, run, tmp_path, guard):
    def keeping(rule):
        keep = [Last(1), rule]
        return {"attach": False, "callbacks": partial(guarded, keep)} if guard else {"attach": {"keep": keep}}

    settings = {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 4, "losses": {3: 2.0, 6: 3.0, 9: 1.0}}
    assert not train(**keeping(Best("eval_score", "min", 2)), **settings).warnings
    assert folders(run) == numbered(3, 9, 12)
    refused = train(tmp_path / "other", **keeping(Best("val_loss", "min")), **settings)
    assert refused.steps == [1, 2, 3] and "Best('val_loss')" in refused.error and "eval_score" in refused.error


def guarded(keep):
    from ckptkit.integrations.transformers import CheckpointGuard

    return [CheckpointGuard(keep=keep)]


def test_save_only_model_is_full_at_a_notice_and_never_resumes_without_an_optimizer(train, run, tmp_path):
    expected = train(tmp_path / "unbroken").weights
    assert train(save_only_model=True, events={3: "kill"}) is None
    assert "weights-only" in train(save_only_model=True).error
    shutil.rmtree(run)
    train(save_only_model=True, events={5: TERM})
    assert train(save_only_model=True).weights == expected
    assert [each.parent.name for each in run.glob("*/optimizer.pt")] == numbered(5)
    again = train(save_only_model=True)
    assert (again.steps, again.weights, again.error) == ([], expected, None)


def noting_callback():
    import transformers

    class Noting(transformers.TrainerCallback):
        def on_save(self, args, state, control, model=None, **context):
            folder = os.path.join(args.output_dir, f"checkpoint-{state.global_step}")
            saved = type(model).from_pretrained(folder).state_dict()
            assert all(torch.equal(saved[name], each) for name, each in model.state_dict().items())
            with open(os.path.join(folder, "note.txt"), "w") as note:
                note.write(str(state.global_step))
            os.remove(os.path.join(folder, "training_args.bin"))

        def on_step_end(self, args, state, control, **context):
            if state.global_step == 12:
                os.makedirs(folder := os.path.join(args.output_dir, "checkpoint-12"))
                open(os.path.join(folder, "early.txt"), "w").close()

    return [Noting()]


def test_on_save_sees_finished_files_and_what_it_adds_is_mirrored(train, run, tmp_path):
    options = {"every": 5, "mirror": tmp_path / "mirror", "keep": Last(2)}
    ended = train(callbacks=noting_callback, attach=options)
    assert not ended.warnings and not ended.error and folders(run) == numbered(10, 12)
    assert (tmp_path / "mirror/checkpoint-12/note.txt").read_text() == "12"
    assert (tmp_path / "mirror/checkpoint-12/early.txt").exists() and command("verify", "--strict", tmp_path)[0] == 0
    assert ended.weights == train(tmp_path / "alone").weights


def editing_callback():
    import transformers

    class Editing(transformers.TrainerCallback):
        def on_save(self, args, state, control, **context):
            if state.is_world_process_zero:
                folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
                (folder / "generation_config.json").write_text('{"max_length": 7}')
                (folder / "training_args.bin").unlink()

    return [Editing()]


@slow
def test_what_on_save_changes_on_rank_0s_node_holds_on_all(train, run, tmp_path):
    attach = {"mirror": tmp_path / "mirror", "shared": False}
    ended = train(ranks=2, nodes="ab", max_steps=2, callbacks=editing_callback, attach=attach)
    assert (ended.error, ended.warnings) == (None, [])
    for place in (run / "a", run / "b", tmp_path / "mirror"):
        assert json.loads((place / "checkpoint-2/generation_config.json").read_text()) == {"max_length": 7}
        assert not (place / "checkpoint-2/training_args.bin").exists() and command("verify", place)[0] == 0


def subclass(model, settings, **arguments):
    import transformers

    class Own(transformers.Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            folder = os.path.join(self.args.output_dir, f"checkpoint-{self.state.global_step}")
            shutil.copy(os.path.join(folder, "model.safetensors"), os.path.join(folder, "copy.bak"))
            shutil.copy(os.path.join(folder, "config.json"), self.args.output_dir)

    return Own(model, transformers.TrainingArguments(**settings), **arguments)


def test_a_subclass_finds_its_files_where_it_wrote_them(train, run):
    assert not train(make=subclass, max_steps=3).error and (run / "config.json").exists()
    assert (run / "checkpoint-2/copy.bak").read_bytes() == (run / "checkpoint-2/model.safetensors").read_bytes() != b""


def sft_trainer(model, settings, train_dataset, eval_dataset, **arguments):
    import datasets
    import tokenizers
    import transformers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(20)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="0")
    rows = datasets.Dataset.from_list([{"input_ids": train_dataset[n]["input_ids"].tolist()} for n in range(22)])
    config = trl.SFTConfig(**settings, bf16=False, gradient_checkpointing=False)
    return trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer, **arguments)


@slow
@pytest.mark.parametrize("lora", [False, True])
def test_trls_trainer(train, run, tmp_path, lora):
    settings = {"make": sft_trainer, "data": "fixed", "lora": lora}
    expected = train(tmp_path / "plain", attach=False, **settings).weights
    assert train(events={3: "kill"}, **settings) is None
    train(events={7: TERM}, **settings)
    resumed = train(**settings)
    assert (resumed.steps[0], resumed.weights, resumed.warnings) == (8, expected, [])
    assert sorted(os.listdir(tmp_path / "plain")) == sorted({*step_dirs(run)} - {"checkpoint-7"})


def sharded_trainer(model, settings, **arguments):
    """Accelerate refuses FSDP without an accelerator, though all that it then calls works on gloo."""
    import accelerate

    trainer = trainer_jobs.plain_trainer(model, settings, **arguments)
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, state_dict_type="SHARDED_STATE_DICT", reshard_after_forward=True
    )
    state = trainer.accelerator.state
    state.distributed_type, state.fsdp_plugin, trainer.is_fsdp_enabled = accelerate.DistributedType.FSDP, plugin, True
    return trainer


@slow
def test_trainer_with_fsdp(train, run, tmp_path):
    settings = {"make": sharded_trainer, "ranks": 2, "attach": {"mirror": tmp_path / "mirror"}}
    expected = train(tmp_path / "unbroken", **settings | {"attach": True}).weights
    assert train(events={3: "kill"}, **settings) is None
    train(events={7: TERM}, **settings)
    shutil.rmtree(run)
    resumed = train(**settings)
    assert (resumed.weights, resumed.warnings) == (expected, []) and resumed.steps[0] > 7
    assert any("fsdp" in name for name in os.listdir(run / "checkpoint-12"))


def test_trainers_own_save_at_sigterm_and_the_deadline(train, run, tmp_path):
    expected = train(tmp_path / "unbroken").weights
    assert train(enable_jit_checkpoint=True, events={3: TERM}).error.code == 128 + TERM
    late = train(attach={"until": timedelta(0)})
    assert (late.steps, late.error.code, folders(run)) == ([], 124, numbered(2, 3))
    assert train(enable_jit_checkpoint=True).weights == expected


def test_a_stream_is_not_read_again_and_one_that_cannot_be_repeated_goes_on(train, run, tmp_path):
    long = {"data": partial(trainer_jobs.Stream, False, 1000), "max_steps": 200, "save_steps": 200}
    train(events={100: TERM}, **long)
    resumed = train(events={101: TERM}, **long)
    assert resumed.steps == [101] and resumed.read < 50, "of 202"
    train(tmp_path / "replay", data="replay", events={5: TERM})
    resumed = train(tmp_path / "replay", data="replay")
    assert resumed.steps == list(range(6, 13)) and "can't go on" in resumed.warnings[0]


@slow
def test_a_stream_that_is_cut_differently_skips_as_under_a_plain_trainer(train, tmp_path):
    expected = train(tmp_path / "unbroken", data="fixed stream").weights
    train(data="fixed stream", events={5: TERM})
    resumed = train(data="fixed stream", dataloader_num_workers=1)
    assert resumed.weights == expected and "without ckptkit" in resumed.warnings[0]


def with_own_loader(model, settings, **arguments):
    import transformers

    class Shuffling(transformers.Trainer):
        def get_train_dataloader(self):
            loader = torch.utils.data.DataLoader(self.train_dataset, 2, num_workers=self.args.dataloader_num_workers)
            return ckptkit.ResumableLoader(loader, shuffle_buffer=6)

    return Shuffling(model, transformers.TrainingArguments(**settings), **arguments)


@slow
def test_a_resumable_loader_of_the_users_shuffles_and_is_strict(train, tmp_path):
    settings = {"make": with_own_loader, "data": "stream"}
    train(events={5: TERM}, **settings)
    assert "exact=False" in train(dataloader_num_workers=1, **settings).error
    assert train(**settings).weights == train(tmp_path / "unbroken", **settings).weights


def test_the_directory_is_a_run_like_any_other(train, run, tmp_path):
    weights = [Last(1), Best("eval_score", "min", weights_only=True)]
    train(attach={"keep": weights}, losses={4: 1.0}, **EVALUATING)
    manager = ckptkit.CheckpointManager(run)
    assert [(each.step, each.weights_only) for each in manager.checkpoints()] == [(4, True), (12, False)]
    assert manager.best("eval_score", "min").path == str(run / "checkpoint-4")
    assert [each.name for each in (run / "checkpoint-12").glob("*.safetensors")] == ["model.safetensors"]
    assert json.loads((run / "checkpoint-4/trainer_state.json").read_text())["global_step"] == 4
    model = trainer_jobs.tiny_model()
    ckptkit.load_weights(run, model)
    assert torch.equal(type(model).from_pretrained(run / "checkpoint-12").lm_head.weight, model.lm_head.weight)
    for line in (
        ["ls"],
        ["inspect"],
        ["pin", "--step", "12"],
        ["copy", tmp_path / "copy"],
        ["prune", "--last", "1", "--yes"],
    ):
        assert command(line[0], run, *line[1:])[0] == 0, line
    assert folders(run) == numbered(12) and "checkpoint-12" in folders(tmp_path / "copy")


def test_an_edit_of_trainers_state_is_named_and_can_be_accepted(train, run, tmp_path):
    options = {"attach": {"mirror": tmp_path / "mirror"}}
    train(events={3: TERM}, **options)
    text = (path := run / "checkpoint-3/trainer_state.json").read_text()
    path.write_text(text, "utf-8-sig")
    assert "seal --force" in problems(run)[0] and "BOM" in command("seal", "--force", path.parent)[2]
    path.write_text(text.replace('"log_history": []', '"log_history": [{"step": 1, "mine": 5}]'))
    assert command("seal", "--force", path.parent)[0] == 0
    resumed = train(events={4: TERM}, **options)
    assert (resumed.steps, resumed.warnings) == ([4], []) and "mine" in (run / "checkpoint-4" / path.name).read_text()


def test_the_fixture_resumes(train, run):
    shutil.copytree(DIRECTORY / "framework", run)
    assert [(item.step, item.status) for item in ckptkit.verify(run).items] == [(4, "ok"), (2, "ok"), (3, "ok")]
    resumed = train(resume=str(run / "checkpoint-2"), **framework.SETTINGS)
    assert (resumed.steps, resumed.warnings) == ([4, 5, 6], [])


def watching_writers(model, settings, *, lacks=None, **arguments):
    """A Trainer whose `large` has the sizes of its large files when its own save returns, and that may lack a name."""
    import transformers

    trainer = trainer_jobs.plain_trainer(model, settings, **arguments)
    trainer.large, save_state = [], transformers.TrainerState.save_to_json

    def noting(state, path):
        folder = os.path.dirname(path)
        trainer.large.append(
            [os.path.getsize(f"{folder}/{name}") > 0 for name in ("model.safetensors", "optimizer.pt")]
        )
        save_state(state, path)

    transformers.TrainerState.save_to_json = noting
    if lacks == "method":
        del transformers.Trainer._push_from_checkpoint
    elif lacks == "writer":
        from ckptkit.integrations.trainer import private

        private.WRITERS_OF_WEIGHTS = ()
    return trainer


@pytest.mark.parametrize(
    ("lacks", "written"), [(None, [False, False]), ("writer", [True, False]), ("method", [True, True])]
)
def test_large_files_are_left_to_a_thread_unless_a_private_name_is_missing(train, run, lacks, written):
    settings = {"make": partial(watching_writers, lacks=lacks), "after": attrgetter("large"), "max_steps": 3}
    ended = train(**settings)
    assert ended.after == [written, [True, True]] and bool(ended.warnings) == (lacks == "method")
    assert {item.status for item in ckptkit.verify(run).items} == {"ok"}
    assert train(**settings | {"max_steps": 4}).steps == [4]


def test_the_private_names_are_there():
    import peft.peft_model
    import safetensors.torch
    import transformers.modeling_utils

    from ckptkit.integrations.trainer import private

    assert not private.missing_from(transformers.Trainer)
    modules = {each.__name__: each for each in (peft.peft_model, transformers.modeling_utils)}
    assert all(
        getattr(modules[module], name) is safetensors.torch.save_file for module, name in private.WRITERS_OF_WEIGHTS
    )


def test_bad_arguments_raise_at_once(tmp_path):
    trainer = trainer_jobs.plain_trainer(trainer_jobs.tiny_model(), {"output_dir": str(tmp_path), "use_cpu": True})
    with pytest.raises(TypeError, match="not a dict"):
        ckptkit.attach({})
    for options, cause in [
        ({"directory": "other"}, "output_dir"),
        ({"every": 0}, "every"),
        ({"mirror": tmp_path}, "place"),
    ]:
        with pytest.raises(ValueError, match=cause):
            ckptkit.attach(trainer, **options)
