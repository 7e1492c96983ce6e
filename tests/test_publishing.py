"""`export` of Trainer's folders and of peft models, loaded again by transformers and peft themselves."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import ckptkit
from ckptkit import CheckpointManager, Files, Trainable
from tests.framework_jobs import language_model
from tests.support import assert_same, command, flip_bit, tree_of

TOKENS = torch.arange(10).reshape(2, 5)
SCORES = {2: 0.3, 4: 0.9, 6: 0.7, 8: 0.1}
TOKENIZER = ["tokenizer.json", "tokenizer_config.json"]
ADAPTER = ["adapter_config.json", "adapter_model.safetensors"]


def make_tokenizer():
    words = tokenizers.models.WordLevel({"?": 0, "ab": 1}, unk_token="?")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), pad_token="?")


def base():
    return language_model()[0]


def lora():
    return peft.LoraConfig(
        r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False, modules_to_save=["ln_f"]
    )


def with_adapters(first, *others):
    model = peft.get_peft_model(base(), lora(), adapter_name=first)
    for name in others:
        model.add_adapter(name, lora())
    return model


def output(model):
    was_training = model.training
    with torch.no_grad():
        logits = model.eval()(TOKENS).logits
    model.train(was_training)
    return logits


def trained(directory, model, steps=8, attached=False, **settings):
    """Trains with a real Trainer, and gives the model's output at each step."""
    outputs, data = {}, language_model()[1]

    class Witness(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **context):
            outputs[state.global_step] = output(model)

    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "per_device_train_batch_size": 2}
    settings = {"max_steps": steps, "save_steps": 2, "learning_rate": 0.01, **quiet, **settings}
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(str(directory), **settings),
        data_collator=transformers.default_data_collator,
        train_dataset=data,
        eval_dataset=data[:2],
        processing_class=make_tokenizer(),
        compute_metrics=lambda _: {"score": SCORES[trainer.state.global_step]},
        callbacks=[Witness()],
    )
    if attached:
        ckptkit.attach(trainer)
    trainer.train()
    return outputs


@pytest.fixture(scope="module")
def full_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trainer")
    return directory, trained(directory, base(), eval_strategy="steps", eval_steps=2, metric_for_best_model="score")


@pytest.fixture
def outputs(full_run, run):
    """Also puts a copy of the run at `run`, as if it had been moved."""
    shutil.copytree(full_run[0], run)
    return full_run[1]


def export(*arguments):
    status, _, errors = command("export", *arguments)
    assert status == 0, errors
    return errors


def loaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def names_in(folder):
    return sorted(each.relative_to(folder).as_posix() for each in Path(folder).rglob("*") if each.is_file())


@pytest.mark.parametrize(
    ("options", "step"),
    [([], 8), (["--step=2"], 2), (["--best"], 4), (["--best=eval_score"], 4), (["--best=eval_score:min"], 8)],
)
def test_a_trainers_newest_or_best_loads_with_its_tokenizer(run, outputs, tmp_path, options, step):
    out = tmp_path / "out"
    assert export(run, out, *options) == ""
    assert names_in(out) == ["config.json", "generation_config.json", "model.safetensors", *TOKENIZER]
    assert_same(output(loaded(out)), outputs[step])
    assert transformers.AutoTokenizer.from_pretrained(out).convert_tokens_to_ids("ab") == 1


def test_shards_in_and_out_and_another_dtype(run, outputs, tmp_path):
    folder, out = run / "checkpoint-6", tmp_path / "out"
    model = loaded(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="20kB")
    assert (folder / "model.safetensors.index.json").exists()
    export(folder, out, "--max-shard-size=1kB")
    assert len(list(out.glob("model-*"))) > 2
    assert_same(output(loaded(out)), outputs[6])
    export(folder, out, "--force", "--dtype=bf16")
    assert not list(out.glob("model-*")) and json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"
    assert_same(loaded(out).lm_head.weight.data, model.lm_head.weight.data.bfloat16())


def test_unfinished_damaged_and_nan_saves_are_passed_over_but_not_a_lost_optimizer(run, outputs, tmp_path):
    (run / "checkpoint-8/trainer_state.json").unlink()
    weights = load_file(path := run / "checkpoint-6/model.safetensors")
    save_file({name: each * torch.nan for name, each in weights.items()}, path)
    assert command("seal", run / "checkpoint-4")[0] == 0
    flip_bit(run / "checkpoint-4/tokenizer.json", 20)
    (run / "checkpoint-2/optimizer.pt").unlink()
    errors = export(run, tmp_path / "out")
    assert errors.count("using step 2 instead") == 3 and "has NaN" in errors and "never finished" in errors
    assert_same(output(loaded(tmp_path / "out")), outputs[2])
    assert "has NaN" in export(run, tmp_path / "named", "--step=6")
    assert command("export", run, tmp_path / "best", "--best")[0] == 1
    (run / "checkpoint-4/tokenizer.json").unlink()
    assert "tokenizer.json: the file is missing" in command("export", run, tmp_path / "best", "--best")[2]
    assert not (tmp_path / "best").exists()


def test_what_a_trainers_run_cannot_give(run, outputs, tmp_path):
    shutil.rmtree(run / "checkpoint-4")
    before = tree_of(run)
    for arguments, cause in [
        ([tmp_path / "out", "--best"], "best model is that of step 4, which is not in"),
        ([tmp_path / "out", "--step=4"], "it has: 8, 6, 2"),
        ([tmp_path / "out", "--best=score:max"], "eval_score"),
        ([run / "checkpoint-2", "--force"], "a checkpoint's own directory"),
    ]:
        status, _, errors = command("export", run, *arguments)
        assert status == 2 and cause in errors
    assert tree_of(run) == before and not (tmp_path / "out").exists()


@pytest.mark.parametrize(("options", "steps"), [([], (8, 6)), (["--best"], (6, 4))])
def test_the_mean_of_a_trainers_checkpoints(run, outputs, tmp_path, options, steps):
    export(run, tmp_path / "out", "--average=2", *options)
    first, second = (loaded(run / f"checkpoint-{step}").state_dict() for step in steps)
    for name, mean in loaded(tmp_path / "out").state_dict().items():
        assert_same(mean, (first[name] + second[name]) / 2)


def test_an_attached_trainers_run_is_exported_through_its_checksums(run, tmp_path):
    outputs = trained(run, base(), attached=True, eval_strategy="steps", eval_steps=2, metric_for_best_model="score")
    out, newest = tmp_path / "out", run / "checkpoint-8"
    for source, options, step in [(run, [], 8), (run, ["--best"], 4), (run / "checkpoint-6", [], 6)]:
        assert export(source, out, "--force", *options) == ""
        assert names_in(out) == ["config.json", "generation_config.json", "model.safetensors", *TOKENIZER]
        assert_same(output(loaded(out)), outputs[step])
    flip_bit(newest / "tokenizer.json", 20)
    assert "using step 6 instead" in export(run, out, "--force")
    assert "using steps 4, 6 instead" in export(run, out, "--force", "--average=2")
    assert command("export", newest, out, "--force")[0] == 1


def adapted(folder):
    return peft.PeftModel.from_pretrained(base(), folder)


@pytest.mark.parametrize("name", ["default", "named"])
def test_a_trainers_one_adapter_loads_from_the_top_whatever_its_name(run, tmp_path, name):
    outputs = trained(run, with_adapters(name), 4)
    export(run, out := tmp_path / "out")
    assert names_in(out) == ["README.md", *ADAPTER, *TOKENIZER]
    assert_same(output(adapted(out)), outputs[4])
    assert "metric_for_best_model" in command("export", run, tmp_path / "other", "--best")[2]
    assert "peft cannot load an adapter from shards" in command("export", run, out, "--max-shard-size=99", "--force")[2]


@pytest.mark.parametrize("attached", [False, True])
def test_several_adapters_keep_their_folders_and_one_can_be_named(run, tmp_path, attached):
    outputs = trained(run, model := with_adapters("default", "other"), 2, attached)
    model.set_adapter("other")
    export(run, tmp_path / "all")
    assert_same(output(adapted(tmp_path / "all")), outputs[2])
    export(run, tmp_path / "one", "--key=other")
    assert names_in(tmp_path / "one") == ["README.md", *ADAPTER, *TOKENIZER]
    for folder in ("all/other", "one"):
        assert_same(output(adapted(tmp_path / folder)), output(model))
    (run / "checkpoint-2/other/adapter_model.safetensors").unlink()
    assert command("export", run, tmp_path / "lost")[0] == 1 and not (tmp_path / "lost").exists()


def test_a_model_does_not_end_up_beside_an_earlier_adapter(run, outputs, tmp_path):
    with_adapters("default").save_pretrained(out := tmp_path / "out")
    assert "--force" in command("export", run, out)[2]
    export(run, out, "--force")
    assert not list(out.glob("adapter*"))
    assert_same(output(loaded(out)), outputs[8])


def test_a_trainers_folder_inside_a_checkpoint_is_exported_through_its_checksums(run, outputs, tmp_path):
    with CheckpointManager(own := tmp_path / "own") as manager:
        for step in (2, 4):
            files = Files(lambda to, step=step: shutil.copytree(run / f"checkpoint-{step}", to, dirs_exist_ok=True), id)
            newest = manager.save(step, {"model": files})
    export(own, tmp_path / "out")
    assert names_in(tmp_path / "out") == ["config.json", "generation_config.json", "model.safetensors", *TOKENIZER]
    assert_same(output(loaded(tmp_path / "out")), outputs[4])
    flip_bit(next(Path(newest.path).rglob("tokenizer.json")))
    assert "using step 2 instead" in export(own, tmp_path / "earlier")
    assert_same(output(loaded(tmp_path / "earlier")), outputs[2])


def injected():
    return peft.inject_adapter_in_model(lora(), base(), adapter_name="named")


def prompted():
    return peft.get_peft_model(base(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


@pytest.mark.parametrize("make", [lambda: with_adapters("default"), injected, prompted])
@pytest.mark.parametrize("config_is", ["among the extras", "in the destination"])
def test_a_peft_model_is_refused_beside_its_bases_config(run, tmp_path, make, config_is):
    model, out = make(), tmp_path / "out"
    extras = model.config.save_pretrained if config_is == "among the extras" else model.config.save_pretrained(out)
    CheckpointManager(run, extras=extras).save(1, {"model": model})
    for destination in [out] if extras else [out, out / "model.safetensors"]:
        status, _, errors = command("export", run, destination)
        assert status == 2 and "extras=model.save_pretrained" in errors and not list(out.glob("*.safetensors"))
    export(run, out / "peft.safetensors")
    ckptkit.load_weights(out / "peft.safetensors", make())


@pytest.mark.parametrize("with_config", [False, True])
def test_a_loops_adapter_is_exported_converted_and_averaged(run, tmp_path, with_config):
    model, adapters = with_adapters("default"), []

    def extras(folder):
        model.save_pretrained(folder)
        if with_config:
            model.config.save_pretrained(folder)

    with CheckpointManager(run, extras=extras) as manager:
        for step in (1, 2):
            for parameter in (each for each in model.parameters() if each.requires_grad):
                parameter.data += 0.25
            saved = manager.save(step, {"model": Trainable(model), "ema": with_adapters("default")})
            adapters.append(load_file(f"{saved.path}/extras/adapter_model.safetensors"))
    export(run, out := tmp_path / "out")
    assert names_in(out) == ["README.md", *ADAPTER] + ["model.safetensors"] * (not with_config)
    assert_same(output(adapted(out)), output(model))
    export(run, out, "--average=2", "--dtype=fp16", "--force")
    for name, mean in load_file(out / "adapter_model.safetensors").items():
        assert_same(mean, ((adapters[0][name].double() + adapters[1][name]) / 2).half())
    assert command("export", run, tmp_path / "ema", "--key=ema")[0] == 2 * with_config
    assert not list(tmp_path.glob("ema/adapter*")), "they are the adapter of another module"


def test_a_merged_model_loads_beside_its_config(run, tmp_path):
    model = with_adapters("default").merge_and_unload()
    CheckpointManager(run, extras=model.config.save_pretrained).save(1, {"model": model})
    export(run, tmp_path / "out")
    assert_same(output(loaded(tmp_path / "out")), output(model))
