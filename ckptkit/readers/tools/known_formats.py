"""Other tools' checkpoints, read without torch and without running a pickle.

Each format is a subclass of `Format` in a module of its own, and is listed below. ckptkit's own is in
`../own_format.py`. Commands never ask which format they have: they go through `../opening.py`.
"""

from ckptkit.readers.tools.accelerate import AccelerateFolder
from ckptkit.readers.tools.dcp import DcpFolder
from ckptkit.readers.tools.deepspeed import DeepSpeedFolder, DeepSpeedSaveDirectory
from ckptkit.readers.tools.hub_cache import HubCacheFolder
from ckptkit.readers.tools.lightning_folder import LightningFolder
from ckptkit.readers.tools.listing import Formats, Session
from ckptkit.readers.tools.other_files import OtherFile
from ckptkit.readers.tools.plain_folder import PlainFolder
from ckptkit.readers.tools.safetensors_file import SafetensorsFile
from ckptkit.readers.tools.shard_index import ShardIndex
from ckptkit.readers.tools.torch_legacy import LegacyTorchFile
from ckptkit.readers.tools.torch_tar import TarTorchFile
from ckptkit.readers.tools.torch_zip import ZipTorchFile
from ckptkit.readers.tools.trainer_folder import TrainerFolder
from ckptkit.storage import Storage
from ckptkit.storage.progress import Meter

# The first format that detects a place gets it. The last of each kind takes whatever is left.
_FORMATS = Formats(
    files=(ZipTorchFile, LegacyTorchFile, SafetensorsFile, TarTorchFile, ShardIndex, OtherFile),
    folders=(
        TrainerFolder,
        LightningFolder,
        DcpFolder,
        DeepSpeedFolder,
        AccelerateFolder,
        DeepSpeedSaveDirectory,
        HubCacheFolder,
        PlainFolder,
    ),
)


def session(storage: Storage, *, quick: bool = False, meter: Meter | None = None, loading: bool = False) -> Session:
    """A context in which files of every known format can be checked and read. See `Session` for the options."""
    return Session(storage, _FORMATS, quick=quick, meter=meter or Meter(), loading=loading)
