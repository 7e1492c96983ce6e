"""`attach` under Lightning: killed, preempted, moved, rolled back and requeued."""

import os
import shutil
import signal
from datetime import timedelta
from fractions import Fraction
from functools import partial

import pytest
import torch

import ckptkit
from ckptkit import Best, Last
from tests.framework_jobs import SLURM
from tests.lightning_jobs import job
from tests.support import command, flip_bit, steps_of
from tests.trainer_jobs import pass_on_no_weights

slow = pytest.mark.slow
TERM = signal.SIGTERM
FILE = "lightning.ckpt"


@pytest.fixture
def train(launch, run):
    def train(directory=run, ranks=1, **settings):
        return launch(partial(job, **settings), ranks, directory)

    return train


def saved(directory):
    return steps_of(ckptkit.CheckpointManager(directory))


def file_of(directory, step):
    (checkpoint,) = (each for each in ckptkit.CheckpointManager(directory).checkpoints() if each.step == step)
    return os.path.join(checkpoint.path, FILE)


def growing_accumulation(pl):
    return [pl.callbacks.GradientAccumulationScheduler({0: 1, 1: 2})]


def cases(*fast, slower):
    return [*fast, *(pytest.param(each, marks=slow) for each in slower)]


@pytest.mark.parametrize(
    "settings",
    cases(
        {"accumulate_grad_batches": 2, "scheduler": "loss_epoch", "val_check_interval": 3},
        slower=[
            {"scheduler": "val/loss", "package": "pytorch_lightning"},
            {"scheduler": "epoch", "max_epochs": -1, "max_steps": 19, "data": "workers", "val_check_interval": 2},
            {"module": "Adversarial"},
            {"precision": "bf16-mixed", "accumulate_grad_batches": 2},
            {"module": "Annealed", "data": "split", "reload_dataloaders_every_n_epochs": 1},
            {"module": "Lora", "data": "split", "check_val_every_n_epoch": 2, "attach": {"background": False}},
            {"callbacks": growing_accumulation, "data": "own loader"},
            {"data": "stream", "accumulate_grad_batches": 2},
            {"data": "stream", "limit_train_batches": 5},
            {"data": "forgetful", "limit_train_batches": 5},
            {"data": "iterable"},
            {"data": "resumable"},
            {"data": "stateful"},
            {"data": "stateful stream"},
            {"data": "two"},
            {"data": "two streams"},
            {"ranks": 2, "scheduler": "loss_epoch", "accumulate_grad_batches": 2},
            {"ranks": 2, "data": "stream"},
            {"ranks": 3},
            {"ranks": 2, "module": "Sharded"},
            {"ranks": 2, "module": "Sharded", "is_split": False},
        ],
    ),
    ids=lambda settings: " ".join(str(getattr(each, "__name__", each)) for each in settings.values()),
)
def test_kills_and_notices_in_and_between_epochs_change_no_bit(train, run, tmp_path, settings):
    expected = train(tmp_path / "unbroken", **settings)
    assert (expected.warnings, expected.error) == ([], None)
    steps, per_epoch = expected.steps, {None: 7, 5: 5}[settings.get("limit_train_batches")]
    epoch_end = steps[-(-per_epoch // settings.get("accumulate_grad_batches", 1)) - 1]
    assert train(events={steps[2]: "kill"}, **settings) is None
    stopped = train(events={epoch_end: TERM}, **settings)
    assert stopped.steps[0] > steps[0] and stopped.error.code == 128 + TERM
    assert train(events={steps[-5]: "kill"}, **settings) is None
    assert train(events={steps[-3]: "stop"}, **settings).steps[-1] == steps[-3]
    resumed = train(**settings)
    assert (resumed.steps, resumed.seen, resumed.warnings) == (steps[-2:], expected.seen[-len(resumed.seen) :], [])
    again = train(resume="last", **settings)
    assert (again.steps, again.error) == ([], None)
    for each in (resumed, again):
        assert (each.weights, each.logs, each.epoch) == (expected.weights, expected.logs, expected.epoch)
    assert command("verify", "--strict", run)[0] == 0


def saving_to(directory, **options):
    return partial(_saver, directory, options)


def _saver(directory, options, pl):
    return [pl.callbacks.ModelCheckpoint(directory, **{"filename": "{step}", "save_top_k": -1} | options)]


@pytest.mark.parametrize(
    "settings", cases({"data": "ordered"}, slower=[{"data": "ordered", "accumulate_grad_batches": 2, "max_steps": 10}])
)
def test_attach_changes_nothing_in_a_run_whose_data_is_not_random(train, tmp_path, settings):
    plain, attached = train(tmp_path / "plain", attach=False, **settings), train(**settings)
    assert (attached.weights, attached.logs) == (plain.weights, plain.logs)


@pytest.mark.parametrize(
    ("saving", "step", "settings"),
    [
        ({"every_n_train_steps": 3}, 9, {"data": "ordered"}),
        pytest.param({"every_n_train_steps": 7}, 7, {"data": "ordered"}, marks=slow),
        pytest.param({"every_n_train_steps": 3}, 9, {"data": "forgetful"}, marks=slow),
        pytest.param({"every_n_train_steps": 3}, 9, {"data": "stateful"}, marks=slow),
        pytest.param({}, 7, {"ranks": 2, "max_steps": 20}, marks=slow),
        pytest.param({}, 10, {"ranks": 2, "val_check_interval": 3}, marks=slow),
        pytest.param({"every_n_train_steps": 3}, 9, {"ranks": 2, "module": "Sharded"}, marks=slow),
    ],
    ids=str,
)
def test_a_run_that_plain_lightning_began_goes_on_in_its_order(train, tmp_path, saving, step, settings):
    settings = settings | {"callbacks": saving_to(tmp_path / "own", **saving)}
    plain, path = train(attach=False, **settings), str(tmp_path / f"own/step={step}.ckpt")
    first = train(resume=path, events={step + 2: TERM}, **settings)
    second = train(resume=path, **settings)
    end = 14 - step if settings.get("data") == "stateful" else None  # it saves no generator for its next epoch
    assert (first.seen + second.seen)[:end] == plain.seen[step:][:end]
    assert (second.steps[-1], second.epoch, first.warnings + second.warnings) == (plain.steps[-1], plain.epoch, [])


@slow
def test_a_run_that_max_steps_ended_in_mid_epoch_can_be_lengthened(train, tmp_path):
    expected = train(tmp_path / "unbroken", max_steps=12)
    train(max_steps=5)
    assert train(max_steps=12).weights == expected.weights
    train(attach=False, data="ordered", max_steps=5, callbacks=saving_to(tmp_path / "own"))
    resumed = train(tmp_path / "taken over", data="ordered", max_steps=8, resume=str(tmp_path / "own/step=5.ckpt"))
    assert resumed.seen == [[10, 11], [12, 13], [0, 1]]


@slow
def test_a_stop_between_two_steps_keeps_the_gradients(train, tmp_path):
    settings = {"accumulate_grad_batches": 2, "max_epochs": 1, "attach": {"every": 100}}
    expected = train(tmp_path / "unbroken", **settings)
    assert len(train(events={1: "late stop"}, **settings).seen) == 3
    resumed = train(**settings)
    assert (resumed.seen, resumed.weights) == (expected.seen[3:], expected.weights)


def averaging(pl):
    return [pl.callbacks.WeightAveraging()]


@slow
def test_a_finished_run_gives_the_weights_that_its_last_hooks_made(train, tmp_path):
    settings = {"callbacks": averaging, "max_epochs": 1}
    expected = train(tmp_path / "unbroken", **settings).weights
    assert train(tmp_path / "not averaged", max_epochs=1).weights != expected
    train(events={3: TERM}, **settings)
    assert train(**settings).weights == train(**settings).weights == expected


@slow
def test_plain_lightning_resumes_from_the_file(train, run):
    train(events={9: TERM})
    assert train(attach=False, resume=file_of(run, 9)).steps == list(range(10, 22))


@slow
def test_a_kill_at_each_change_on_the_disk_loses_nothing(train, tmp_path, torture, tally):
    settings = {"max_steps": 2, "attach": {"background": False, "every": 1, "keep": Last(1)}}
    expected = train(**settings).weights
    for count in range(0, 1000, 1 if torture else 4):
        if train(directory := tmp_path / str(count), events={1: count}, **settings) is not None:
            break
        resumed = train(directory, **settings)
        assert (resumed.weights, resumed.warnings, saved(directory)[-1]) == (expected, [], 2), count
    assert count > 15
    tally("kills of an attached framework", count if torture else count // 4)


def test_damage_and_nan_are_passed_over_and_a_new_machine_resumes_from_the_mirror(train, run, tmp_path):
    settings = {"max_steps": 10, "limit_val_batches": 0, "attach": {"keep": Last(2), "mirror": tmp_path / "mirror"}}
    expected = train(tmp_path / "unbroken", **settings | {"attach": True}).weights
    train(events={2: TERM}, **settings)
    train(events={4: TERM}, **settings)
    assert "has NaN" in train(events={5: "nan", 8: TERM}, **settings).warnings[0]
    shutil.rmtree(run)
    flip_bit(file_of(tmp_path / "mirror", 4), 300)
    resumed = train(**settings)
    assert (resumed.steps[0], resumed.weights) == (3, expected) and "is damaged" in " ".join(resumed.warnings)


@slow
def test_a_named_checkpoint_counts_once(train, run, tmp_path):
    expected = train(tmp_path / "unbroken", resume=True).weights
    train(events={8: TERM}, resume="hpc")
    assert "False asks not to resume" in train(resume=False).error
    assert train(resume=file_of(run, 8), events={9: TERM}).steps == [9]
    earlier = file_of(run, 6)
    assert train(tmp_path / "fork", resume=earlier).weights == expected
    assert train(resume=earlier, events={7: TERM}).steps == [7]
    resumed = train(resume=earlier)
    assert (resumed.steps[0], resumed.weights) == (8, expected)


def impatient(pl):
    return [pl.callbacks.EarlyStopping("val/loss", patience=2)]


@slow
@pytest.mark.parametrize(
    ("settings", "last"), [({}, 21), ({"val_check_interval": 2}, 6), ({"val_check_interval": 2, "min_steps": 11}, 11)]
)
def test_early_stopping_keeps_its_count_and_stays_stopped(train, settings, last):
    settings = settings | {"callbacks": impatient, "max_epochs": 9, "scores": {0: 9.0}}
    train(events={last - 2: TERM}, **settings)
    stopped = train(**settings)
    again = train(**settings)
    assert (stopped.steps, again.steps, again.weights) == ([last - 1, last], [], stopped.weights)


def test_best_rules_and_the_commands(train, run, tmp_path):
    settings = {"val_check_interval": 3, "scores": {3: 2.0, 6: 1.0, 10: 3.0}, "max_steps": 11}
    keeping = {"every": 4, "keep": [Last(1), Best("val/loss", "min")]}
    assert train(attach=keeping, **settings).warnings == [] and saved(run) == [6, 11]
    assert command("export", run, tmp_path / "best.safetensors", "--best", "val/loss")[0] == 0
    model = torch.nn.ModuleDict(
        {"layers": torch.nn.ModuleDict({"0": torch.nn.Linear(3, 16), "3": torch.nn.Linear(16, 1)})}
    )
    for source, step in ((run, 11), (tmp_path / "best.safetensors", 6)):
        ckptkit.load_weights(source, model)
        assert torch.equal(model.layers["0"].weight, torch.load(file_of(run, step))["state_dict"]["layers.0.weight"])
    misnamed = train(tmp_path / "misnamed", attach={"keep": Best("val_loss", "min")}, **settings)
    assert misnamed.steps == [1, 2, 3] and "val/loss" in misnamed.error


@slow
@pytest.mark.parametrize("metric", ["loss_epoch", "loss_step"])
def test_a_rule_may_go_by_a_training_metric(train, run, metric):
    outcome = train(attach={"every": 100, "keep": Best(metric, "min")}, val_check_interval=3)
    assert (outcome.error, outcome.warnings) == (None, [])
    assert ckptkit.CheckpointManager(run).best(metric, "min").step in (3, 6, 7, 10, 13, 14, 17, 20, 21)


@slow
def test_the_weights_of_a_sharded_run_are_exported(train, run, tmp_path):
    import safetensors.torch

    train(ranks=2, module="Sharded", max_steps=2)
    assert os.path.isdir(file_of(run, 2)) and command("export", run, tmp_path / "model.safetensors")[0] == 0
    assert safetensors.torch.load_file(tmp_path / "model.safetensors")["layers.0.weight"].shape == (16, 3)


@slow
@pytest.mark.parametrize("module", ["Regression", "Sharded"])
def test_each_rank_has_a_disk_of_its_own(train, tmp_path, module):
    settings = {"ranks": 2, "module": module, "max_epochs": 1}
    expected = train(**settings).weights
    settings |= {"attach": {"shared": False, "mirror": tmp_path / "mirror"}}
    train(tmp_path / "node {rank}", events={3: TERM}, **settings)
    shutil.rmtree(tmp_path / "node 1")
    resumed = train(tmp_path / "node {rank}", **settings)
    assert (resumed.error, resumed.weights) == (None, expected) and resumed.steps[0] > 3


@slow
@pytest.mark.parametrize(("module", "first_step"), [("Normed", 5), ("Drifting", None)])
def test_replicas_lose_no_step_with_rank_0s_node_if_they_are_alike(train, tmp_path, module, first_step):
    settings = {"ranks": 2, "module": module, "max_steps": 6, "before": pass_on_no_weights}
    expected = train(**settings).weights
    settings |= {"attach": {"shared": False, "mirror": tmp_path / "mirror"}}
    assert train(tmp_path / "node {rank}", events={5: "kill"}, **settings) is None
    assert command("verify", "--strict", tmp_path / "node 1")[0] == 0
    for lost in ("node 0", "mirror"):
        shutil.rmtree(tmp_path / lost)
    resumed = train(tmp_path / "node {rank}", **settings)
    if first_step is None:
        assert "Bring the missing node back" in resumed.error
    else:
        assert (resumed.error, resumed.steps[0], resumed.weights) == (None, first_step, expected)


def on_slurm(record):
    """`scontrol` is a script that notes its arguments, and the steps that are saved by then."""
    script = record.parent / "scontrol"
    script.write_text(f'#!/bin/sh\necho "$@" $(ls "{record.parent}/run" | grep -c step) >> "{record}"\n')
    script.chmod(0o755)
    os.environ.update(SLURM, PATH=f"{record.parent}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.parametrize("number", cases(signal.SIGUSR1, slower=[signal.SIGHUP, signal.SIGUSR2]))
def test_slurms_signal_saves_and_then_requeues(train, run, tmp_path, number):
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    settings = {"before": partial(on_slurm, record := tmp_path / "calls"), "attach": {"every": 100}}
    settings |= {} if number == signal.SIGUSR1 else {"plugins": [SLURMEnvironment(requeue_signal=number)]}
    stopped = train(events={3: number}, **settings)
    assert isinstance(stopped.error, ckptkit.Preempted) and stopped.steps[-1] == 3 and saved(run) == [3]
    assert train(events={4: TERM}, **settings).steps == [4]
    assert record.read_text() == "requeue 1 1\n" and not list(tmp_path.glob("hpc*"))


@slow
def test_the_deadline(train, run):
    assert train(attach={"until": timedelta(0)}).error.code == 124 and saved(run) == []


def best_path(trainer, model):
    return trainer.checkpoint_callback.best_model_path


@slow
def test_the_users_model_checkpoint_goes_on_with_atomic_files(train, tmp_path):
    saver = saving_to(tmp_path / "own", save_top_k=1, monitor="val/loss", filename="best", enable_version_counter=False)
    settings = {"callbacks": saver, "scores": {7: 2.0, 14: 1.0}, "after": best_path, "attach": {"every": 100}}
    train(events={8: TERM}, **settings)
    assert train(events={14: 0}, **settings) is None, "killed at the first sync of its own file"
    assert torch.load(best := tmp_path / "own/best.ckpt")["global_step"] == 7
    assert train(**settings).after == train(**settings).after == str(best)
    assert torch.load(best)["global_step"] == 14


def allow_fractions():
    torch.serialization.add_safe_globals([Fraction])


def adding_a_fraction(pl):
    return [pl.callbacks.LambdaCallback(on_save_checkpoint=lambda _, __, saved: saved.update(odd=Fraction(1, 3)))]


def test_what_the_safe_loader_refuses_is_found_at_the_start(train, run):
    refused = train(setting=Fraction(1, 3))
    assert refused.steps == [] and "hyperparameters (fractions.Fraction)" in refused.error
    refused = train(callbacks=adding_a_fraction)
    assert refused.steps == [1, 2] and "'odd'" in refused.error


def test_the_plugin_alone_warns_of_such_a_value_at_its_first_save(tmp_path):
    from ckptkit.integrations.lightning import AtomicCheckpointIO

    AtomicCheckpointIO().save_checkpoint({"hyper_parameters": {"share": 0.3}}, tmp_path / "plain.ckpt")
    with pytest.warns(ckptkit.CheckpointWarning, match="hyper_parameters.*fractions.Fraction"):
        AtomicCheckpointIO().save_checkpoint({"hyper_parameters": {"share": Fraction(1, 3)}}, tmp_path / "odd.ckpt")


@slow
@pytest.mark.parametrize("remedy", [{"fit": {"weights_only": False}}, {"before": allow_fractions}])
def test_the_remedies_for_such_a_value(train, remedy):
    train(setting=Fraction(1, 3), events={3: TERM}, **remedy)
    assert train(setting=Fraction(1, 3), max_steps=4, **remedy).steps == [4]


def test_a_stream_is_not_read_again_and_one_that_cannot_be_repeated_goes_on(train, tmp_path):
    long = {"data": "long stream", "attach": {"every": 500}, "max_steps": 500}
    train(events={100: TERM}, **long)
    resumed = train(events={101: TERM}, **long)
    assert resumed.seen == [[200, 201]] and resumed.read < 50
    train(tmp_path / "replay", data="replay", max_steps=9, events={5: TERM})
    resumed = train(tmp_path / "replay", data="replay", max_steps=9)
    assert resumed.steps == [6, 7, 8, 9] and "can't go on" in resumed.warnings[0]


@slow
@pytest.mark.parametrize("data", ["stream", "forgetful"])
def test_a_stream_under_a_limit_goes_on_or_starts_again_as_under_plain_lightning(train, data):
    settings = {"data": data, "limit_train_batches": 2}
    assert train(**settings).seen == train(attach=False, **settings).seen


@slow
@pytest.mark.parametrize("step", [3, 7])
def test_a_split_that_was_drawn_anew_is_refused(train, run, step):
    train(data="unseeded split", events={step: TERM})
    resumed = train(data="unseeded split")
    assert resumed.steps == [] and "random_split" in resumed.error and saved(run)[-1] == step


@slow
def test_a_subset_that_each_epoch_draws_anew_goes_on(train, tmp_path):
    settings = {"data": "split", "reload_dataloaders_every_n_epochs": 1}
    expected = train(tmp_path / "unbroken", **settings).weights
    train(events={14: TERM}, **settings)
    resumed = train(**settings)
    assert (resumed.steps[0], resumed.weights, resumed.warnings) == (15, expected, [])


@pytest.mark.s3
def test_a_new_machine_resumes_from_a_bucket(train, tmp_path, bucket):
    expected = train(tmp_path / "unbroken").weights
    attach = {"mirror": f"{bucket.root}/run", "storage_options": bucket.options}
    assert train(tmp_path / "lost", events={9: TERM}, attach=attach).error.code == 128 + TERM
    moved = train(attach=attach)
    assert (moved.steps[0], moved.weights, moved.warnings) == (10, expected, [])


@slow
@pytest.mark.parametrize("module", ["Regression", "Sharded"])
def test_two_ranks_go_on_as_three(train, module):
    settings = {"module": module, "max_steps": 6}
    assert train(ranks=2, events={3: TERM}, **settings).steps == [1, 2, 3, 4]
    resumed = train(ranks=3, **settings)
    assert (resumed.error, resumed.steps) == (None, [5, 6]) and "ranks" in resumed.warnings[0]


@slow
def test_another_batch_size_goes_on_from_the_same_share(train):
    train(events={4: TERM}, max_epochs=1)
    resumed = train(data="larger batches", max_epochs=1)
    assert resumed.steps == [5, 6] and "same share" in resumed.warnings[0]


@slow
def test_a_quick_check_is_no_part_of_the_run(train, run):
    assert train(fast_dev_run=True).steps == [1] and saved(run) == []


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_has_the_private_names(package):
    import importlib

    import torchmetrics

    from ckptkit.integrations.lightning import private

    pl = importlib.import_module(package)
    trainer = pl.Trainer(logger=False, accelerator="cpu", callbacks=[pl.callbacks.LearningRateFinder()])
    assert private.Internals(trainer).missing() == [] and private.tuners_of(trainer) == [False]
    assert set(private._RESTART_FLAGS) <= vars(trainer.fit_loop).keys()
    assert private.seconds_to_wait(pl.strategies.DDPStrategy(timeout=timedelta(seconds=7))) == 7
    private.read_from(combined := pl.utilities.CombinedLoader(range(2), "max_size"), ["a"])
    assert (private.mode_of(combined), next(iter(combined))[0], combined.iterables) == ("max_size", "a", range(2))
    metric = torchmetrics.SumMetric()
    assert [getattr(metric, name) for name in private.state_names_of(metric)] == [0, 0]
    with pytest.raises(ValueError, match="needs the directory"):
        ckptkit.attach(trainer)


def lose_a_name():
    from ckptkit.integrations.lightning import private

    private.NAMES["results"] += "_of_old"


@slow
def test_without_a_private_name_saves_stay_safe_in_the_foreground(train, run, tmp_path):
    settings = {"before": lose_a_name, "attach": {"keep": Last(2)}}
    assert train(events={5: "kill"}, **settings) is None
    resumed = train(**settings)
    assert resumed.steps == list(range(5, 22)) and "lacks" in resumed.warnings[0] and train(**settings).steps == []
    assert {name.partition("step=")[2] for name in os.listdir(run)} == {"4.ckpt", "18.ckpt", "20.ckpt", ""}
    assert "cannot give it a mirror" in train(before=lose_a_name, attach={"mirror": tmp_path / "mirror"}).error
    train(tmp_path / "ours", max_steps=2)
    assert "cannot resume" in train(tmp_path / "ours", **settings).error


def keeping_last(pl, folder):
    return [pl.callbacks.ModelCheckpoint(folder, save_last=True, every_n_train_steps=1)]


@slow
def test_last_finds_a_plain_runs_file_but_not_that_of_a_first_job_under_attach(train, run, tmp_path):
    line = {"callbacks": partial(keeping_last, folder=tmp_path / "plain"), "resume": "last"}
    assert train(attach=False, events={3: "kill"}, **line) is None
    assert train(events={5: TERM}, **line).steps == [4, 5]
    line |= {"callbacks": partial(keeping_last, folder=tmp_path / "new"), "attach": {"every": 100}}
    assert train(tmp_path / "other", events={3: "kill"}, **line) is None
    assert train(tmp_path / "other", events={1: TERM}, **line).steps == [1]


def monitoring(pl):
    return [pl.callbacks.ModelCheckpoint(monitor="step", mode="min")]


@slow
def test_model_checkpoint_keeps_its_best_through_a_new_log_folder_and_a_lost_one_is_named(train, run):
    line = {"callbacks": monitoring, "logger": True, "after": best_path}
    train(events={9: TERM}, **line)
    best = train(**line).after
    assert "version_0" in best and "epoch=0" in best
    os.remove(best)
    assert "is not here" in train(**line).warnings[0]
