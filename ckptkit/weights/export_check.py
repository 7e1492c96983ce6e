"""Having the safetensors library open an exported file before it is published."""

import os
import tempfile

from safetensors import SafetensorError, safe_open

from ckptkit.errors import UnsupportedStateError
from ckptkit.run.formats.safetensors import Header
from ckptkit.storage import Writer, system


def confirm_readable(writer: Writer, opening: bytes, header: Header) -> None:
    """Raise UnsupportedStateError unless the library finds in the written file the tensors that `header` describes.

    The library opens only local paths. For a file that has none yet, such as an upload, it gets a sparse local file
    with the same `opening` and length, which is all that it looks at.
    """
    descriptor = getattr(writer, "fd", None)
    path = None if descriptor is None else system.path_of_open_file(descriptor)
    try:
        found = _describe(path) if path else _describe_likeness(opening, header.file_size)
    except OSError:  # some mounts cannot read a file that is still being written
        found = _describe_likeness(opening, header.file_size)
    if found != {span.name: (span.dtype, span.shape) for span in header.spans}:
        raise UnsupportedStateError("the safetensors library finds other tensors in the export than were written")


def _describe_likeness(opening: bytes, size: int) -> dict[str, tuple[str, tuple[int, ...]]]:
    with tempfile.TemporaryDirectory(prefix="ckptkit-") as directory:
        with open(path := os.path.join(directory, "export.safetensors"), "wb") as file:
            file.write(opening)
            file.truncate(size)
        return _describe(path)


def _describe(path: str) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The dtype and the shape of each tensor. For torch, the library would map the file a second time."""
    try:
        with safe_open(path, "numpy") as file:
            slices = ((name, file.get_slice(name)) for name in file.keys())  # noqa: SIM118
            return {name: (each.get_dtype(), tuple(each.get_shape())) for name, each in slices}
    except SafetensorError as error:
        raise UnsupportedStateError(f"the safetensors library cannot open the export ({error})") from None
