"""Planning the restore of one object that has `load_state_dict`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ckptkit.state import loaders, modules, optimizers, parallelism, tallies
from ckptkit.state.files import Files, SavedFiles
from ckptkit.state.instances import SavedInstance
from ckptkit.state.module_matching import plan_module
from ckptkit.state.optimizer_matching import plan_optimizer
from ckptkit.state.parameter_names import ParameterNames
from ckptkit.state.placement import Placer
from ckptkit.state.plan import Plan, Stage
from ckptkit.state.walk import Path, SavedObject, leaves, show


def plan_object(plan: Plan, placer: Placer, names: ParameterNames, live: Any, saved: Any, path: Path) -> None:
    if type(saved) is type(live):  # from inside an object of an allowed class
        saved = loaders.state_dict_of(saved)
    state, about = (saved.state, saved.about) if isinstance(saved, SavedObject) else (saved, {})
    kind = about.get("kind")
    parallelism.refuse_unsupported(live, path)
    if saved is None or (isinstance(live, torch.amp.GradScaler) and live.is_enabled() and state == {}):
        plan.missing(f"{show(path)} (saved empty)")
    elif kind == tallies.KIND:
        if isinstance(live, nn.Module) and tallies.names(tallies.of(live)) == tallies.names(state):
            plan.loaded_entries.add(path[0])
            state = placer.place(state, None)
            plan.add(Stage.OTHERS, path, lambda: tallies.load(live, state))
        else:
            plan.conflict(f"{show(path)} is a {type(live).__name__} that adds up other things than {describe(saved)}")
    elif isinstance(live, nn.Module) and modules.has_named_keys(present := live.state_dict()):
        if kind != "optimizer" and modules.has_named_keys(state):
            plan_module(plan, placer, live, present, state, path, from_plain_data=kind is None)
        else:
            plan.conflict(f"{show(path)} is a module here, and {describe(saved)} in the checkpoint")
    elif isinstance(live, Optimizer) and optimizers.is_optimizer_state(state):
        plan_optimizer(plan, placer, live, SavedObject(state, about, getattr(saved, "gradients", None)), path, names)
    elif _is_another_kind(live, state, about):
        plan.conflict(f"{show(path)} is a {type(live).__name__} here, and {describe(saved)} in the checkpoint")
    else:
        plan.loaded_entries.add(path[0])
        needs_guide = any(isinstance(each, Tensor | SavedInstance) for _, each in leaves(state, containers=True))
        state = placer.place(state, loaders.present_state(live) if needs_guide else None)
        plan.add(Stage.OTHERS, path, lambda: loaders.load_into(live, state))


def describe(saved: Any) -> str:
    if isinstance(saved, Files | SavedFiles):
        return "Files"
    if isinstance(saved, SavedObject):
        return f"the state of a {saved.about.get('class') or saved.about.get('algorithm') or saved.about.get('kind')}"
    return f"a {saved.class_name if isinstance(saved, SavedInstance) else type(saved).__name__}"


def _is_another_kind(live: Any, state: Any, about: dict[str, Any]) -> bool:
    """Schedulers accept any dict. A class that was only renamed still has the same keys."""
    if about.get("class") == type(live).__name__ or not (about or isinstance(live, Optimizer)):
        return False
    present = loaders.present_state(live)
    if not isinstance(present, Mapping):
        return False
    return not isinstance(state, Mapping) or present.keys() != state.keys()
