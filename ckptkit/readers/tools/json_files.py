"""The JSON files that other tools keep beside their weights."""

import codecs
import re
from typing import Any

from ckptkit.errors import FormatError, Problem
from ckptkit.readers.tools import impostors
from ckptkit.readers.tools.listing import File, Folder
from ckptkit.run.formats import bounded_json
from ckptkit.run.formats.bounded_json import LimitError

MAX_SIZE = 128 << 20

_SPARE_VALUES = 1_000_000
_BYTES_PER_VALUE = 8
_CONFIG = re.compile(
    r"((adapter|generation|tokenizer|preprocessor|processor|scheduler)_)?config\.json|model_index\.json"
)


def read_object(file: File) -> dict[str, Any]:
    """The file's JSON object, which may hold NaN. It raises FormatError with the cause if there is none."""
    if (size := file.reader.size) > MAX_SIZE:
        raise LimitError(f"{size:,} bytes of JSON is beyond the limit of {MAX_SIZE:,}")
    if file.opening.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise FormatError("not valid JSON (it starts with the byte order mark of UTF-16: save it as plain UTF-8)")
    if file.opening.lstrip().startswith(b"{"):
        data = bounded_json.read_range(file.reader, 0, size)
    elif (cause := impostors.failed_copy(file)) or file.opening.lstrip().startswith(b"["):
        raise FormatError(cause or "not a JSON object")
    else:
        data = bytearray(file.opening)  # enough for the library to say what is wrong
    max_values = _SPARE_VALUES + size // _BYTES_PER_VALUE
    return bounded_json.parse_object(data, MAX_SIZE, max_values=max_values, allow_nan=True)


def config_problems(folder: Folder) -> list[Problem]:
    """A problem for each of Hugging Face's configuration files in the folder that is there but cannot be parsed."""
    problems = []
    for name in filter(_CONFIG.fullmatch, folder.file_names):
        try:
            read_object(folder.file(name))
        except (LimitError, OSError):
            continue  # neither proves damage, and the weights can be checked without the file
        except FormatError as error:
            problems.append(Problem(name, str(error)))
    return problems
