"""From what was read to a plan for the live state, on as many ranks as there now are."""

from collections.abc import MutableMapping
from typing import Any

from ckptkit.errors import FormatError, abbreviate
from ckptkit.formats.manifest import Manifest
from ckptkit.ranks import Collective
from ckptkit.snapshot.read import Contents
from ckptkit.state import rng as generators
from ckptkit.state.capture import RNG_PATH
from ckptkit.state.decode import Decoder
from ckptkit.state.devices import Placer
from ckptkit.state.match import match
from ckptkit.state.plan import Plan, Stage
from ckptkit.state.walk import leaves, show


def plan_restore(
    state: MutableMapping[str, Any],
    contents: Contents,
    manifest: Manifest,
    call: Collective,
    *,
    strict: bool,
    rng: bool,
) -> Plan:
    decoder = Decoder(contents.tensors, keep_objects=True)
    saved, salt = contents.decode(decoder), f"{call.rank}/{call.size}"
    if call.rank >= manifest.world_size:
        # A generator that all the saved ranks had in the same state is meant to be shared.
        copied = {name: value for name, value in saved.items() if manifest.world_size == 1 or name in manifest.per_rank}
        for _, leaf in leaves(copied):
            if type(leaf) in generators.GENERATOR_KINDS:
                generators.branch(leaf, salt)
    plan = match(state, saved, Placer(decoder.saved_devices, contents.parts), strict, manifest.weights_entry)
    for name in contents.passed_over:
        plan.unclaimed(show((name,)))
    rng = rng and contents.rng is not None
    if rng:
        states = decoder.decode(contents.rng, RNG_PATH)
        if not isinstance(states, dict) or not {"python", "numpy", "torch"} <= states.keys():
            raise FormatError("the checkpoint's random number generators are not well-formed")
        if call.rank and call.size != manifest.world_size:
            plan.add(Stage.GENERATORS, (), lambda: generators.branch_globals(states, salt))
        else:
            plan.add(Stage.GENERATORS, (), generators.plan_globals(states, plan.notes.append))
    plan.notes += resizing_notes(manifest, call.size, list(contents.entries), rng=rng)
    return plan


def resizing_notes(manifest: Manifest, size: int, entries: list[str], *, rng: bool = False) -> list[str]:
    """What became of the state that each rank had for itself."""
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
