"""What becomes of the saved random number generators, on as many ranks as there now are."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ckptkit.errors import FormatError, abbreviate
from ckptkit.ranks import Collective
from ckptkit.run.formats import merging, tree
from ckptkit.run.formats.manifest import Manifest
from ckptkit.run.formats.tree import Node
from ckptkit.state import parallelism, rng
from ckptkit.state.plan import Plan, Stage
from ckptkit.state.walk import leaves, show


def branch_copied_generators(saved: Mapping[str, Any], manifest: Manifest, call: Collective) -> None:
    """Put a new rank's copies of rank 0's generator objects on streams of their own."""
    if call.rank < manifest.world_size:
        return
    # A generator that all the saved ranks had in the same state is meant to be shared.
    copied = {name: value for name, value in saved.items() if manifest.world_size == 1 or name in manifest.per_rank}
    for _, leaf in leaves(copied):
        if type(leaf) in rng.GENERATOR_KINDS:
            rng.branch(leaf, _salt(call))


def takes_weights(state: Mapping[str, Any], entries: Mapping[str, Node], manifest: Manifest) -> bool:
    """Whether a restore takes a checkpoint's weights, if it has any. One that doesn't is only a look, and no resume.

    Without a weights entry, the weights are the entries with modules or other tools' files, or else those with tensors.
    """
    if manifest.weights_entry in (*entries, *manifest.tool_entries):
        return manifest.weights_entry in state
    holders = [name for name, node in entries.items() if merging.holds_model(node, ("module",))]
    holders += manifest.tool_entries
    holders = holders or [name for name, node in entries.items() if any(tree.tensor_nodes(node))]
    return not holders or any(name in state for name in holders)


def plan_globals(plan: Plan, states: Any, state: Mapping[str, Any], manifest: Manifest, call: Collective) -> None:
    if not isinstance(states, dict) or not {"python", "numpy", "torch"} <= states.keys():
        raise FormatError("the checkpoint's random number generators are not well-formed")
    # On other ranks, a generator without a state of its own is left to start from rank 0's, as it first did.
    if "dtensor" in states and (states["dtensor"] or call.size == manifest.world_size):
        meshes = (each.device_mesh for each in parallelism.dtensors_in(state))
        mesh = next((each for each in meshes if each.device_type != "cpu" and each.get_coordinate() is not None), None)
        plan.add(Stage.GENERATORS, (), partial(rng.set_dtensor_generator, states["dtensor"], mesh))
    if call.size == manifest.world_size:
        plan.add(Stage.GENERATORS, (), rng.plan_globals(states, plan.notes.append))
        return
    # Random operations on DTensors need one generator for the whole mesh. Where no ranks were compared, go by those.
    in_common = manifest.has_common_generator
    if in_common is None:
        in_common = any(parallelism.has_dtensors(value) for value in state.values())
    salt = _salt(call) if call.rank else None
    plan.add(Stage.GENERATORS, (), rng.plan_resized_globals(states, plan.notes.append, salt, in_common=in_common))


def resizing_notes(manifest: Manifest, size: int, entries: list[str], *, rng: bool = False) -> list[str]:
    """The warning that says what became of the state that each rank had for itself, if there is need of one."""
    saved_on, effects = manifest.world_size, []
    if differing := [show((name,)) for name in entries if name in manifest.per_rank]:
        fate = f"those from rank {size} on were dropped" if size < saved_on else "each new rank got rank 0's"
        effects.append(f"{abbreviate(differing)} differed between ranks: each remaining rank got its own, and {fate}")
    elif saved_on == 1 and rng:
        effects.append("every rank got the same entries")
    if rng:
        others = "the others' were dropped" if size == 1 else "every other rank got a new stream of its own"
        effects.append(f"rank 0's random numbers go on, and {others}")
    if saved_on == size or not effects:
        return []
    return [f"step {manifest.step} was saved on {saved_on} ranks and is read on {size}: {'; '.join(effects)}"]


def _salt(call: Collective) -> str:
    return f"{call.rank}/{call.size}"
