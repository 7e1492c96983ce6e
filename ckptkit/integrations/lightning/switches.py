"""What training has frozen, thawed or put into eval mode, as a fine-tuning schedule does. Lightning saves neither."""

from collections.abc import Mapping
from typing import Any

_Settings = dict[str, dict[str, bool]]


class Switches:
    """Only changes since the script set the module up are recorded, so an edit to the script still counts."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._at_first = self._now()

    def progress(self) -> _Settings:
        return {
            kind: {name: is_on for name, is_on in now.items() if is_on != self._at_first[kind].get(name)}
            for kind, now in self._now().items()
        }

    def restore(self, saved: Mapping[str, Mapping[str, bool]]) -> None:
        for kind, owners in self._owners().items():
            for name in owners.keys() & saved[kind].keys():
                setattr(owners[name], kind, saved[kind][name])

    def _owners(self) -> dict[str, dict[str, Any]]:
        return {"requires_grad": dict(self._module.named_parameters()), "training": dict(self._module.named_modules())}

    def _now(self) -> _Settings:
        owners = self._owners().items()
        return {kind: {name: getattr(each, kind) for name, each in named.items()} for kind, named in owners}
