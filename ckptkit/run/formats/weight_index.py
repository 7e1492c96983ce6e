"""The Hugging Face index that says which shard holds each tensor, as ckptkit writes it."""

import json

SUFFIX = ".index.json"


def dump(weight_map: dict[str, str], total_size: int) -> bytes:
    return json.dumps({"metadata": {"total_size": total_size}, "weight_map": weight_map}, indent=2).encode()
