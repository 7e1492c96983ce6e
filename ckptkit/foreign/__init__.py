"""Other tools' checkpoints, read without torch and without running a pickle.

Each format is a subclass of `Format` in a module of its own, and is listed below. ckptkit's own is in
`audit/own_format.py`. Commands never ask which format they have: they go through `audit/opening.py`.
"""

from ckptkit.foreign.accelerate import AccelerateFolder
from ckptkit.foreign.dcp import DcpFolder
from ckptkit.foreign.deepspeed import DeepSpeedFolder, DeepSpeedSaveDirectory
from ckptkit.foreign.hub_cache import HubCacheFolder
from ckptkit.foreign.lightning_folder import LightningFolder
from ckptkit.foreign.other_files import OtherFile
from ckptkit.foreign.places import Formats, Session
from ckptkit.foreign.plain_folder import PlainFolder
from ckptkit.foreign.safetensors_file import SafetensorsFile
from ckptkit.foreign.sharded import ShardIndex
from ckptkit.foreign.torch_legacy import LegacyTorchFile
from ckptkit.foreign.torch_tar import TarTorchFile
from ckptkit.foreign.torch_zip import ZipTorchFile
from ckptkit.foreign.trainer import TrainerFolder
from ckptkit.progress import Meter
from ckptkit.storage import Storage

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
