"""Which files of a Trainer's checkpoint only a resume needs, so that thinning may take them."""

from collections.abc import Collection

from ckptkit.readers.tools import deepspeed, file_names
from ckptkit.readers.tools.trainer_folder import TRAINING_STATE


def only_for_resume(paths: Collection[str]) -> set[str]:
    """Those among the paths of a folder's files. DeepSpeed's shards count unless they hold the only weights."""
    has_model = any(file_names.model_name(path) or file_names.SHARD.fullmatch(path) for path in paths)

    def is_of_deepspeed(path: str) -> bool:
        return path == "latest" or deepspeed.DEFAULT_TAG.fullmatch(path.partition("/")[0]) is not None

    return {path for path in paths if TRAINING_STATE.fullmatch(path) or (has_model and is_of_deepspeed(path))}
