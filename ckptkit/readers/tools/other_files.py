"""A file in no format that ckptkit reads: an unrelated one, a damaged checkpoint, or another library's weights."""

import re
from contextlib import suppress

from ckptkit.errors import FormatError, UnsupportedStateError
from ckptkit.readers.tools import file_names, impostors, pickles, tar_archive, zip_archive
from ckptkit.readers.tools.interface import FileFormat
from ckptkit.readers.tools.items import Item, ItemKind
from ckptkit.readers.tools.lazy_tree import Tree
from ckptkit.readers.tools.listing import File

_SIGNATURES = {
    zip_archive.SIGNATURE: "a zip archive that torch did not write",
    b"\x1f\x8b\x08": "compressed with gzip",
    b"BZh9": "compressed with bzip2",
    b"\xfd7zXZ\0": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\x89HDF\r\n": "an HDF5 file",
    b"\x93NUMPY": "a NumPy array",
    b"GGUF": "a GGUF file",
}
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_NAMED_AS_WEIGHTS = re.compile("model|weights|checkpoint|ckpt", re.IGNORECASE)


class OtherFile(FileFormat):
    @classmethod
    def detect(cls, file: File) -> bool:
        return True

    @property
    def kind(self) -> ItemKind:
        return "unknown"

    @property
    def is_checkpoint(self) -> bool:
        file = self.place
        if file.is_expected or not file_names.may_be_weights(file.name):
            return file.is_expected
        if _NAMED_AS_WEIGHTS.search(file.name) and not file.entry.size:
            return True
        with suppress(OSError, FormatError):
            return impostors.failed_download(file) is not None
        return False

    def examine(self) -> Item:
        description, is_whole = self._identify()
        note = f"it is {description}, which ckptkit does not read"
        return self.item("unchecked" if is_whole else "unreadable", note=note)

    def open(self) -> Tree:
        raise UnsupportedStateError(f"{self.place.path} is {self._identify()[0]}, not a torch or safetensors file")

    def _identify(self) -> tuple[str, bool]:
        """What the file is, and whether it was seen to be whole. It raises FormatError if that is nothing healthy."""
        file = self.place
        if file.detection_error:
            raise file.detection_error
        if cause := impostors.failed_copy(file):
            raise FormatError(cause)
        if zip_archive.SIGNATURE.startswith(file.opening):
            raise FormatError(f"cut short after {len(file.opening)} bytes")
        if tar_archive.is_tar(file.opening):
            tar_archive.read_members(file.reader)
            return "a tar archive that torch did not write", True
        for signature, description in _SIGNATURES.items():
            if file.opening.startswith(signature):
                return description, False
        if _PICKLE.match(file.opening) and self._is_one_pickle():
            return "a plain pickle that torch.save did not write", True
        raise FormatError(f"neither torch.save nor safetensors wrote it: it starts with {file.opening[:8]!r}")

    def _is_one_pickle(self) -> bool:
        return pickles.trace_whole(self.place.reader).end == self.place.reader.size
