"""The NAME.ckpt folder of Lightning's sharded strategies: torch.distributed.checkpoint's files, and a meta.pt."""

import re
from collections.abc import Collection
from typing import Any

from ckptkit.errors import Problem
from ckptkit.readers.tools.dcp import DcpFolder
from ckptkit.readers.tools.interface import identify
from ckptkit.readers.tools.items import Item, ItemKind, combined
from ckptkit.readers.tools.listing import Folder

META = "meta.pt"
"""The file with the counters, the callbacks and the schedulers. Lightning writes it last."""
UNFINISHED = Problem(META, "the file is missing, so the save never finished")

_DEFAULT_NAME = re.compile(r"epoch=[0-9]+-step=[0-9]+(-v[0-9]+)?\.ckpt")


class LightningFolder(DcpFolder):
    @classmethod
    def detect(cls, folder: Folder) -> bool:
        if _has_own_meta(folder):
            return True
        # A save that died early goes by its name, or by the saves beside it.
        if not folder.name.endswith(".ckpt") or (folder.entries and not DcpFolder.detect(folder)):
            return False
        others = (folder.parent.listable([name]) for name in folder.parent.folder_names if name.endswith(".ckpt"))
        return bool(_DEFAULT_NAME.fullmatch(folder.name)) or any(any(map(_has_own_meta, each)) for each in others)

    @property
    def kind(self) -> ItemKind:
        return "lightning"

    def examine(self) -> Item:
        shards = super().examine()
        if not self.place.has_file(META):
            return combined(self.place.path, self.kind, [shards], [UNFINISHED])
        meta = identify(self.place.file(META)).check()
        item = combined(self.place.path, self.kind, [shards, meta]).at(meta.position)
        has_optimizer = any(str(each.keys[0]).startswith("optimizer_") for each in self._metadata[0].values())
        return item.as_weights_only() if item.is_sound and not has_optimizer else item

    def read_entries(self, names: Collection[str]) -> dict[Any, Any]:
        entries = identify(self.place.file(META)).read_entries(names)
        return entries if entries.keys() >= set(names) else super().read_entries(names) | entries


def _has_own_meta(folder: Folder) -> bool:
    return folder.has_file(META) and identify(folder.file(META)).kind == "lightning"
