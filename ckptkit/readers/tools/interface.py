"""The interface that every format offers, ckptkit's own included: detect, check, choose, outline and open."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar, overload

from ckptkit.errors import DamageError, FormatError, Problem
from ckptkit.readers.tools import file_names
from ckptkit.readers.tools.items import Item, ItemKind, ItemStatus
from ckptkit.readers.tools.lazy_tree import Tree, children_of
from ckptkit.readers.tools.listing import File, Folder
from ckptkit.readers.tools.outline import Row, outline_tree
from ckptkit.readers.tools.saved_weights import SavedWeights, pick_weights
from ckptkit.run.formats.bounded_json import LimitError
from ckptkit.run.records import Committed
from ckptkit.storage import Reader, Storage

T = TypeVar("T")


class Picker(Protocol):
    """Calls `read` on the checkpoint that is meant by the path of a run of ckptkit's, or of one of its checkpoints."""

    def __call__(self, storage: Storage, path: str, read: Callable[[Committed], T], *, weights: bool) -> T: ...


class Wanted(NamedTuple):
    """What a caller wants of a checkpoint: all of it, or only the `weights` of the model or of the entry `key`."""

    weights: bool = False
    key: str | None = None
    picker: Picker | None = None
    """Takes another checkpoint of a run than the newest good one, as --step and --best do."""


class Format(ABC):
    """One file or folder in one tool's format. An instance remembers what it has parsed.

    A new format subclasses `FileFormat` or `FolderFormat`, and defines `detect`, `examine` and `open`.
    """

    place: File | Folder
    can_be_part: ClassVar[bool] = True
    """Whether another tool's checkpoint folder may hold one of these, as Trainer's holds DeepSpeed's."""

    @property
    @abstractmethod
    def kind(self) -> ItemKind:
        """What `verify` reports as the item's kind."""

    @property
    def is_checkpoint(self) -> bool:
        """Whether the file or folder is one checkpoint.

        False for an unrelated file, and for a folder that merely may have checkpoints in it.
        """
        return True

    @abstractmethod
    def examine(self) -> Item:
        """The format's own part of `check`. It may raise FormatError or DamageError instead of reporting damage."""

    @abstractmethod
    def open(self) -> Tree:
        """The whole contents, with tensors that are read on demand. Call `check_for_reading` first."""

    def check(self) -> Item:
        """Check the checkpoint. Only FileNotFoundError is raised, for a place that has gone since it was listed."""
        try:
            return self.examine()
        except LimitError as error:
            return self.item("unreadable", note=str(error))
        except FormatError as error:
            return self.item("damaged", (Problem(self.place.name, str(error)),))
        except DamageError as damage:
            return self.item("damaged", damage.problems)
        except FileNotFoundError:
            raise
        except OSError as error:
            return self.item("unreadable", note=str(error))

    def item(self, status: ItemStatus, problems: tuple[Problem, ...] = (), *, note: str = "") -> Item:
        """An item with this checkpoint's path and kind."""
        return Item(self.place.path, status, problems=problems, note=note, kind=self.kind)

    def check_for_reading(self) -> None:
        """Raise DamageError or FormatError unless what `open` gives can be trusted."""
        if problems := self.examine().problems:
            raise DamageError(*problems)

    def choose(self, use: Callable[["Format"], T], wanted: Wanted) -> T:
        """Call `use` on the checkpoint that this stands for. A run tries its checkpoints until one proves intact."""
        return use(self)

    def open_weights(self, key: str | None, rank: int = 0, world_size: int = 1) -> SavedWeights:
        """The model, or the entry `key`, which has dots between its levels.

        Where each of `world_size` ranks saved a model of its own, it is that of `rank`.
        """
        return SavedWeights(self.place.path, pick_weights(self.open(), self.place.path, key))

    def info(self) -> Mapping[str, Any]:
        """What the checkpoint records beside its state, and no resume restores."""
        return {}

    def outline(self) -> list[Row]:
        """A row for each node of the contents, for `inspect`."""
        return outline_tree(self.open().root)

    def read_entries(self, names: Collection[str]) -> dict[Any, Any]:
        """The top-level entries that have one of these names. A format may find them without opening the rest."""
        return {key: value for key, value in children_of(self.open().root).items() if key in names}

    def open_state(self, tree: Tree) -> Any:
        """The contents of `tree`, which `open` gave, in the form that live objects load. It is what `import` saves."""
        return tree.root

    def torch_reader(self) -> Reader | None:
        """The file, if torch.load can read the whole contents from it."""
        return None

    def select(self, key: str | None, *, weights: bool) -> tuple["Format", str | None]:
        """The file or folder that this one stands for, and what remains of `key` within it.

        With `weights`, it is the part that holds the entry `key`, or by default the model.
        """
        return self, key

    def files(self) -> list[File]:
        """The files that `open` reads. It must have passed `check_for_reading`."""
        return [self.place] if isinstance(self.place, File) else []


class FileFormat(Format):
    """A format whose checkpoint is one file."""

    place: File

    def __init__(self, file: File) -> None:
        self.place = file

    @classmethod
    @abstractmethod
    def detect(cls, file: File) -> bool:
        """Whether the file is in this format, or is the damaged remains of one that was."""

    def check(self) -> Item:
        item, model = super().check(), file_names.model_name(self.place.name)
        # A script may keep its optimizer beside a model_5.safetensors, but Hugging Face's own names are for weights.
        return replace(item, lacks_state=True) if model and not model.stem[-1].isdigit() else item


class FolderFormat(Format):
    """A format whose checkpoint is a folder."""

    place: Folder
    can_be_part = False
    is_searched_when_named: ClassVar[bool] = False
    """Whether `verify` on this very folder gives a line for each checkpoint in it, and not one for the whole."""

    def __init__(self, folder: Folder) -> None:
        self.place = folder

    @classmethod
    @abstractmethod
    def detect(cls, folder: Folder) -> bool:
        """Whether the folder is in this format, or is the damaged remains of one that was."""

    def folders_to_search(self) -> list[str]:
        """For a folder that is not one checkpoint, the subfolders in which there may be some."""
        return [
            name for name in self.place.folder_names if name not in ("site-packages", "node_modules", "__pycache__")
        ]

    def own_faults(self) -> list[Item]:
        """For a folder that is not one checkpoint, damage that no check of a checkpoint in it would show."""
        return []


@overload
def identify(place: File) -> FileFormat: ...
@overload
def identify(place: Folder) -> FolderFormat: ...
def identify(place: File | Folder) -> Any:
    """The format of a file or folder. One that cannot be read gets the last format, whose check reports why."""
    *known, other = place.session.formats.files if isinstance(place, File) else place.session.formats.folders
    try:
        chosen = next((each for each in known if each.detect(place)), other)
    except (OSError, FormatError) as error:
        place.detection_error, chosen = error, other
    return chosen(place)
