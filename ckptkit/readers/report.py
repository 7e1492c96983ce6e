"""The report that `verify` returns."""

from dataclasses import dataclass

from ckptkit.readers.tools.items import Item


@dataclass(frozen=True)
class VerifyReport:
    """What `verify` found at one path.

    In each folder, `items` are oldest first. `newest_good` has one for each run or numbered series with any.
    """

    path: str
    items: tuple[Item, ...]
    resume_from: Item | None
    quick: bool
    newest_good: tuple[Item, ...] = ()

    @property
    def ok(self) -> bool:
        """There is a checkpoint, and nothing is damaged or unreadable."""
        faulty = any(item.status in ("damaged", "unreadable") for item in self.items)
        return not faulty and any(item.is_sound for item in self.items)
