"""Which files a captured state becomes, and writing them."""

import json
import platform
from collections.abc import Iterator
from datetime import datetime, timezone

import numpy as np
import torch
from torch import Tensor

from ckptkit._version import VERSION
from ckptkit.catalog import names
from ckptkit.errors import FormatError, UnsupportedStateError
from ckptkit.formats import checksums, tree
from ckptkit.formats.manifest import FileRecord, Manifest, Role
from ckptkit.state.capture import Captured, Part
from ckptkit.storage import BLOCK_SIZE, Storage
from ckptkit.tensors.write import TensorFile

MAX_FILE_SIZE = 32 << 30
"""Well within the 10,000 blocks that an object store allows an upload."""

_MANIFEST_ALLOWANCE = 64 << 10


class Snapshot:
    """Every file laid out, so that what can't be stored is refused before anything is written."""

    def __init__(self, captured: Captured) -> None:
        self._captured = captured
        self._tensor_files: dict[str, tuple[Role, TensorFile]] = {}
        self._texts: dict[str, tuple[Role, bytes]] = {}
        try:
            if captured.weights:
                self._lay_out_weights(captured.weights)
            if captured.rest:
                self._lay_out_tensors("state", captured.rest, {})
                self._texts[names.STATE_TREE] = "state", tree.dump(captured.rest.document)
        except FormatError as error:
            raise UnsupportedStateError(
                f"the state has too much that is not a tensor ({error}): keep bulk data in tensors or arrays"
            ) from None
        contents = sum(file.size for _, file in self._tensor_files.values())
        self.size = contents + sum(len(text) for _, text in self._texts.values()) + _MANIFEST_ALLOWANCE

    @property
    def with_nan(self) -> list[str]:
        """Known once it is written."""
        scanned = (name for _, file in self._tensor_files.values() for name in sorted(file.with_nan))
        return [*scanned, *self._captured.with_nan]

    def write(self, storage: Storage, directory: str, step: int, metrics: dict[str, float]) -> Manifest:
        created = datetime.now(timezone.utc)
        files = [
            FileRecord(name, role, file.size, file.write(storage, storage.join(directory, name)))
            for name, (role, file) in self._tensor_files.items()
        ]
        for name, (role, text) in self._texts.items():
            storage.write_bytes(storage.join(directory, name), text)
            blocks = (memoryview(text)[start : start + BLOCK_SIZE] for start in range(0, len(text), BLOCK_SIZE))
            files.append(FileRecord(name, role, len(text), tuple(map(checksums.describe, blocks))))
        weights = self._captured.weights
        return Manifest(
            step=step,
            created=created,
            metrics=metrics,
            has_nan=bool(self.with_nan),
            weights_entry=next(iter(weights.document["entries"])) if weights else None,
            world_size=1,
            versions={
                "ckptkit": VERSION,
                "torch": str(torch.__version__),
                "numpy": np.__version__,
                "python": platform.python_version(),
            },
            files=tuple(files),
        )

    def _lay_out_weights(self, weights: Part) -> None:
        files = self._lay_out_tensors("weights", weights, {tree.WEIGHTS_TREE_KEY: tree.dump(weights.document).decode()})
        if len(files) > 1:
            index = {
                "metadata": {"total_size": sum(tensor.nbytes for tensor in weights.tensors.values())},
                "weight_map": {tensor: name for name, tensors in files.items() for tensor in tensors},
            }
            self._texts[names.WEIGHTS_INDEX] = "weights", json.dumps(index, indent=2).encode()

    def _lay_out_tensors(self, role: Role, part: Part, first_metadata: dict[str, str]) -> dict[str, dict[str, Tensor]]:
        groups = list(_split(part.tensors))
        files = {names.tensor_file(role, index, len(groups)): group for index, group in enumerate(groups)}
        for index, (name, group) in enumerate(files.items()):
            metadata = {"format": "pt", **(first_metadata if index == 0 else {})}
            self._tensor_files[name] = role, TensorFile(group, self._captured.watched, metadata)
        return files


def _split(tensors: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    group: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors.items():
        if group and size + tensor.nbytes > MAX_FILE_SIZE:
            yield group
            group, size = {}, 0
        group[name] = tensor
        size += tensor.nbytes
    yield group
