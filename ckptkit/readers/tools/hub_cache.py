"""One repository in the cache of the Hugging Face Hub, whose snapshots are folders of links to its blobs."""

from ckptkit.errors import NoCheckpointError, abbreviate
from ckptkit.readers.tools.interface import Format, identify
from ckptkit.readers.tools.listing import Folder
from ckptkit.readers.tools.plain_folder import PlainFolder

_SNAPSHOTS = "snapshots"


class HubCacheFolder(PlainFolder):
    is_checkpoint = False

    @classmethod
    def detect(cls, folder: Folder) -> bool:
        names = folder.folder_names
        return _SNAPSHOTS in names and (folder.name.startswith("models--") or {"blobs", "refs"} <= set(names))

    def folders_to_search(self) -> list[str]:
        return [_SNAPSHOTS]  # the blobs are the same files again, among downloads that are still under way

    def select(self, key: str | None, *, weights: bool) -> tuple[Format, str | None]:
        """The snapshot of the main branch, or else the only one."""
        snapshots = self.place.folder(_SNAPSHOTS)
        names = snapshots.folder_names
        if (main := self._main_revision()) in names or len(names) == 1:
            return identify(snapshots.folder(main if main in names else names[0])), key
        listed = abbreviate([f"{_SNAPSHOTS}/{name}" for name in names]) or "none"
        raise NoCheckpointError(
            f"{self.place.path} has no snapshot of its main branch, so give the path of one: {listed}"
        )

    def _main_revision(self) -> str:
        try:
            return self.place.file("refs/main").opening.decode(errors="replace").strip()
        except FileNotFoundError:
            return ""
