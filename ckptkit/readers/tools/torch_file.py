"""What the three formats of torch.save share: one pickle, whose tensors are views of storages that lie beside it."""

from abc import abstractmethod
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from ckptkit.errors import FormatError
from ckptkit.readers.tools import pickles, recorded_steps
from ckptkit.readers.tools.interface import FileFormat
from ckptkit.readers.tools.items import Item, ItemKind
from ckptkit.readers.tools.lazy_tree import Tree
from ckptkit.readers.tools.pickled_tree import TreeMaker
from ckptkit.readers.tools.torch_pickle import PickledStorage, PickledTensor
from ckptkit.storage import Reader
from ckptkit.storage.thread_locks import cached_property

_LIGHTNING_KEY = b"pytorch-lightning_version"


class TorchFile(FileFormat):
    @abstractmethod
    def check_bytes(self) -> str | None:
        """Raise for damage. Otherwise return why there were no checksums to compare, or None if they match."""

    @abstractmethod
    def read_pickle(self) -> pickles.Trace:
        """The pickle of the saved object."""

    @abstractmethod
    def open_storage(self, storage: PickledStorage) -> Reader | None:
        """The bytes of a storage, or None if they cannot be used as they are."""

    def tensors_by_id(self) -> dict[str, PickledTensor]:
        """The tensors that are described outside the pickle."""
        return {}

    @property
    def kind(self) -> ItemKind:
        return "lightning" if _LIGHTNING_KEY in self.place.opening else "torch"

    def examine(self) -> Item:
        why_unchecked = self.check_bytes()
        item = self.item("unchecked" if why_unchecked else "ok", note=why_unchecked or "")
        with suppress(FormatError):  # the bytes are whole, so a pickle that is too large or too odd is no fault
            item = item.at(recorded_steps.position_in(self.read_entries(recorded_steps.KEYS)))
            if self.kind == "lightning" and "optimizer_states" not in self.top_level:
                return item.as_weights_only()
        return item

    def check_for_reading(self) -> None:
        self.check_bytes()

    def open(self) -> Tree:
        root = self._tree_maker().convert(self.trace.value)
        return Tree(root, recorded_steps.position_in(root if isinstance(root, dict) else {}))

    def torch_reader(self) -> Reader | None:
        return self.place.reader

    def read_entries(self, names: Collection[str]) -> dict[Any, Any]:
        maker = self._tree_maker()
        return {name: maker.convert(self.top_level[name], (name,)) for name in names if name in self.top_level}

    @cached_property
    def top_level(self) -> dict[Any, Any]:
        """The items or attributes of the saved object, as the pickle has them."""
        return pickles.contents(self.trace.value)

    @property
    def trace(self) -> pickles.Trace:
        if isinstance(self._trace_or_error, FormatError):
            raise self._trace_or_error
        return self._trace_or_error

    @cached_property
    def _trace_or_error(self) -> pickles.Trace | FormatError:
        try:
            return self.read_pickle()
        except FormatError as error:
            return error

    def _tree_maker(self) -> TreeMaker:
        return TreeMaker(self.place.reader, self.trace.end, self.open_storage, self.tensors_by_id())
