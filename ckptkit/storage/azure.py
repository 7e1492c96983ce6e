"""Azure's Blob Storage through adlfs, where an account with a hierarchical namespace (ADLS Gen2) has real folders."""

from typing import Any

from ckptkit.storage.remote import RemoteStorage


class AzureStorage(RemoteStorage):
    # Asking the account takes a right of its own, so this is learnt from the folders that come by.
    _has_real_folders: bool | None = None

    def _listing(self, fs: Any, native: str) -> list[dict[str, Any]]:
        listing = super()._listing(fs, native)
        if not listing and "/" in native:  # for a prefix without blobs, adlfs raises FileNotFoundError
            self._has_real_folders = True
        return listing

    def _remove_folder(self, path: str) -> None:
        if self._has_real_folders is False:
            return
        is_real = self.request(path, _is_real_folder)
        self._has_real_folders = self._has_real_folders or is_real
        if is_real and not self.entries(path):
            self.remove(path)  # adlfs's rmdir removes only containers; the store refuses if a file has come since


def _is_real_folder(fs: Any, native: str) -> bool:
    """Whether a folder is a blob of its own, which its metadata says, and not just the start of other blobs' names."""
    try:
        info = fs.info(native)
    except FileNotFoundError:
        return False
    return info["type"] == "directory" and bool(info.get("metadata"))
