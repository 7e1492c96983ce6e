"""What the name of a file or folder says: whether it is a checkpoint, which series it is in, and how far it got."""

import re
from collections.abc import Iterator
from typing import NamedTuple

SHARD = re.compile(r"(?P<stem>.+)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})(?P<suffix>(\.\w+)?\.[a-z]+)")
INDEX = re.compile(r"(?P<stem>.+)\.(safetensors|bin)(?:\.(?P<early>\w+))?\.index(?:\.(?P<late>\w+))?\.json")

_MODEL_STEMS = (
    r"(?:pytorch_)?model(?:_[0-9]+)?|diffusion_pytorch_model|adapter_model|pytorch_lora_weights|learned_embeds"
)
_MODEL_FILE = re.compile(rf"(?P<stem>{_MODEL_STEMS})(?:\.(?P<variant>\w+))?\.(?:safetensors|bin)")
_CHECKPOINT_FILE = re.compile(
    r".*\.(pt|pth|th|pt2|ckpt|safetensors)(\.tar)?"
    r"|((diffusion_)?pytorch_model.*|adapter_model.*|pytorch_lora_weights|training_args)\.bin"
    r"|(optimizer|scheduler|sampler|dl_state_dict)(_[0-9]+)?(_rank[0-9]+)?\.bin"
    r"|(random_states|custom_checkpoint)_[0-9]+\.pkl",
    re.IGNORECASE,
)
_WEIGHTS_ENDING = re.compile(
    r".*\.(bin|pkl|pickle|tar|ptl|sft|distcp|gguf|onnx|h5|hdf5|keras|msgpack|npz|nemo|pdparams|tflite|weights)",
    re.IGNORECASE,
)
_CHECKPOINT_FOLDER = re.compile(r"(checkpoint|ckpt|step|iter|epoch)[a-z]*[=_-]?[0-9]", re.IGNORECASE)
_PART_OF_ONE = re.compile(r"rank|shard|-of-[0-9]|consolidated|rng_state|random_states|custom_checkpoint", re.IGNORECASE)

_NUMBER = re.compile(
    r"(?P<label>(?<![a-z])[a-z]+|)(?P<gap>[=_-]?)(?P<digits>[0-9]{1,18})(?P<fraction>\.[0-9]+(?:e-?[0-9]+)?(?=.))?",
    re.IGNORECASE,
)
_STEP_LABEL = re.compile(r".*(steps?|iters?|iterations?|updates?)|it", re.IGNORECASE)
_EPOCH_LABEL = re.compile(r".*epochs?|ep|e", re.IGNORECASE)
_METRIC_LABEL = re.compile(r".*(loss|acc|accuracy|score|ppl|bleu|wer|map|iou|psnr|fid|reward|error)", re.IGNORECASE)
_RUN_LABEL = re.compile(r"seed|fold|trial|split|layer|expert|lr|bs", re.IGNORECASE)
_COUNTER_LABEL = re.compile(r"[ac-z]?|model|net|ckpt|checkpoint|weights|snapshot|save|state|batch", re.IGNORECASE)
_ALIAS = re.compile(r"(?<![a-z])(last|latest|best|final)(?![a-z])", re.IGNORECASE)


class EpochAndStep(NamedTuple):
    """How far training had got, as far as that is known."""

    epoch: int | None = None
    step: int | None = None

    @property
    def key(self) -> tuple[int, ...]:
        """The known numbers. The epoch comes first, since some scripts count steps anew in each epoch."""
        return tuple(number for number in self if number is not None)


class ModelName(NamedTuple):
    """A Hugging Face weights file without its ending. A variant is a tag such as "fp16"."""

    stem: str
    variant: str | None


def is_checkpoint_file(name: str) -> bool:
    """Whether only a checkpoint would have this name, so that any other contents are a fault."""
    return bool(_CHECKPOINT_FILE.fullmatch(name) or INDEX.fullmatch(name) or model_name(name))


def may_be_weights(name: str) -> bool:
    """Whether weights are often published under this ending, though other data is too."""
    return _WEIGHTS_ENDING.fullmatch(name) is not None


def model_name(name: str) -> ModelName | None:
    """The model that a file or a shard index holds, if it has one of the names that Hugging Face's libraries load."""
    if index := INDEX.fullmatch(name):
        name = ".".join(filter(None, (index["stem"], index["early"] or index["late"], "safetensors")))
    match = _MODEL_FILE.fullmatch(name)
    # Many programs keep a format of their own in a "model.bin".
    is_ambiguous = name.startswith("model") and name.endswith(".bin")
    return ModelName(match["stem"], match["variant"]) if match and not is_ambiguous else None


def is_numbered_checkpoint(name: str) -> bool:
    return _CHECKPOINT_FOLDER.search(name) is not None


def is_part_of_one(name: str) -> bool:
    """Whether the numbers in the name count ranks or shards of one checkpoint, and not its versions."""
    return _PART_OF_ONE.search(name) is not None


def series_pattern(name: str) -> str:
    """The name with "#" for each number that changes from one save to the next."""
    return _NUMBER.sub(lambda each: each[0] if _names_the_run(each) else f"{each['label']}{each['gap']}#", name)


def alias_pattern(name: str) -> str | None:
    """For a name such as "G_latest.pth" or "last.pt", its pattern with "#" for that word."""
    pattern, count = _ALIAS.subn("#", series_pattern(name))
    return pattern if count else None


def position_in(name: str) -> EpochAndStep:
    """The numbers that the name labels as an epoch and as a step."""
    epoch, step = (
        next((int(each["digits"]) for each in _NUMBER.finditer(name) if label.fullmatch(each["label"])), None)
        for label in (_EPOCH_LABEL, _STEP_LABEL)
    )
    return EpochAndStep(epoch, step)


def counters_in(name: str) -> tuple[int, ...]:
    """The whole numbers in the name that may count saves, as opposed to metrics and settings."""
    return tuple(int(each["digits"]) for each in _counters(name))


def _counters(name: str) -> Iterator[re.Match[str]]:
    for number in _NUMBER.finditer(name):
        if not (number["fraction"] or _names_the_run(number) or _METRIC_LABEL.fullmatch(number["label"])):
            yield number


def _names_the_run(number: re.Match[str]) -> bool:
    """Whether the number tells runs or models apart, as in "seed_1" and "resnet50"."""
    label = number["label"]
    if _RUN_LABEL.fullmatch(label):
        return not number["fraction"]
    labels = (_COUNTER_LABEL, _STEP_LABEL, _EPOCH_LABEL, _METRIC_LABEL)
    return not (number["gap"] or number["fraction"] or any(each.fullmatch(label) for each in labels))
