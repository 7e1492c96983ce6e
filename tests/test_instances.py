"""Dataclasses, configs, enums and the like are stored by their attributes and filled in place."""

import dataclasses
import enum
import uuid
from collections import deque, namedtuple

import attrs
import numpy as np
import pydantic
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

import ckptkit
from ckptkit import CheckpointWarning, StateMismatchError, UnsupportedStateError
from tests.support import assert_same, make_state, plain


class Phase(enum.Enum):
    WARMUP = 1
    DECAY = 2


class Parts(enum.Flag):
    HEAD = 1
    BODY = 2


Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass
class Progress:
    tokens: object = 0
    inner: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    tokens: object = 0
    inner: object = None


@attrs.define
class Defined:
    tokens: object = 0
    inner: object = None


@attrs.frozen
class FrozenDefined:
    tokens: object = 0
    inner: object = None


class Model(pydantic.BaseModel):
    tokens: object = 0
    inner: object = None
    _seen: int = 0


class FrozenModel(Model, frozen=True):
    pass


@dataclasses.dataclass
class WithOwnState:
    tokens: int = 0
    connection: object = None

    def __getstate__(self):
        return (self.tokens,)

    def __setstate__(self, state):
        (self.tokens,) = state


@pytest.mark.parametrize("kind", [Progress, Frozen, Defined, FrozenDefined, Model, FrozenModel])
def test_an_instance_is_filled_in_place_unless_it_is_frozen(manager, kind):
    def build(n):
        inner = Progress(Phase(n), Pair(torch.full((2,), n), {"array": np.full(2, n), "id": uuid.UUID(int=n)}))
        return kind(tokens=n, inner=inner)

    manager.save(1, {"progress": build(2)})
    state = {"progress": (live := build(1))}
    inner, tensor = live.inner, live.inner.inner.left
    manager.restore(state)
    restored = state["progress"]
    assert type(restored) is kind and (restored is live) == ("Frozen" not in kind.__name__)
    assert (restored.tokens, restored.inner.tokens) == (2, Phase.DECAY) and restored.inner is inner
    assert inner.inner.left is tensor
    assert_same(inner.inner, build(2).inner.inner)
    loaded = manager.load()["progress"]
    assert list(loaded)[:2] == ["tokens", "inner"] and loaded["inner"]["tokens"] == {"name": "DECAY", "value": 2}
    with torch.serialization.safe_globals([kind, Progress, Phase, Pair]):
        loaded = manager.load()["progress"]
    assert type(loaded) is kind and loaded.inner.tokens is Phase.DECAY and type(loaded.inner.inner) is Pair


def test_later_checkpoints_follow_the_object_that_the_script_holds(manager):
    for total in (3, 6):
        progress = Progress()
        with torch.serialization.safe_globals([Progress]):
            for _ in manager.steps({"progress": progress}, total, every=1):
                progress.tokens += 1
    assert progress.tokens == manager.load()["progress"]["tokens"] == 6


def test_a_pydantic_model_keeps_its_private_attributes_and_equals_its_original(manager):
    saved, live = Model(tokens=3), Model()
    saved._seen = 7
    manager.save(1, {"config": saved})
    manager.restore({"config": live})
    assert live == saved and live._seen == 7 and live.model_fields_set == {"tokens"}


def test_a_classs_own_getstate_wins(manager):
    manager.save(1, {"progress": WithOwnState(5, connection=lambda: None)})
    manager.restore({"progress": (live := WithOwnState(connection=print))})
    assert (live.tokens, live.connection) == (5, print)


def test_objects_inside_an_instance_are_restored_by_name(manager):
    source, target = make_state(steps=2), make_state(1)
    manager.save(1, {"all": Frozen(source["model"], source["optimizer"])})
    manager.restore({"all": Frozen(target["model"], target["optimizer"])})
    assert_same(*(plain({name: each[name] for name in ("model", "optimizer")}) for each in (target, source)))


@pytest.mark.parametrize("read_only", [False, True])
def test_omegaconf(manager, read_only):
    def build(rate):
        config = OmegaConf.create(
            {"optim": {"rate": rate, "betas": [0.9, rate]}, "alias": "${optim.rate}", "due": "???"}
        )
        OmegaConf.set_struct(config, True), OmegaConf.set_readonly(config, read_only)
        return config

    manager.save(1, {"config": build(0.5)})
    state = {"config": (live := build(0.1))}
    part = live.optim
    manager.restore(state)
    assert OmegaConf.to_yaml(state["config"]) == OmegaConf.to_yaml(build(0.5)) and state["config"].alias == 0.5
    assert (state["config"] is live, part.rate) == ((False, 0.1) if read_only else (True, 0.5))
    assert OmegaConf.is_struct(state["config"]) and manager.load()["config"]["alias"] == "${optim.rate}"


def test_a_hugging_face_config(manager):
    from transformers import CLIPConfig

    saved, live = CLIPConfig(projection_dim=7, text_config={"hidden_size": 16}), CLIPConfig()
    text = live.text_config
    manager.save(1, {"config": saved})
    manager.restore({"config": live})
    assert live.to_dict() == saved.to_dict() and live.text_config is text
    assert manager.load()["config"]["text_config"]["hidden_size"] == 16


def test_enums_as_keys_flags_and_inside_an_objects_state(manager):
    def build(n):
        optimizer = torch.optim.SGD([{"params": [nn.Parameter(torch.ones(1))], "phase": Phase(n)}])
        return {"seen": {Phase(n): n}, "parts": Parts(n + 1), "optimizer": optimizer}

    manager.save(1, build(2))
    manager.restore(state := build(1))
    assert state["seen"] == {Phase.DECAY: 2} and state["parts"] == Parts.HEAD | Parts.BODY
    assert state["optimizer"].param_groups[0]["phase"] is Phase.DECAY and manager.load()["seen"] == {"DECAY": 2}


def test_classes_in_a_list_must_be_allowed_and_one_error_names_them_all(manager):
    saved = {"replay": deque([Pair(torch.ones(2), Phase.WARMUP)], 9), "log": [Progress()], "alone": Defined()}
    with pytest.raises(UnsupportedStateError, match=r"add_safe_globals\(\[\S+Pair, \S+Phase, \S+Progress\]\)"):
        manager.save(1, saved)
    state = {"replay": deque(maxlen=9), "log": [], "alone": Defined()}
    with torch.serialization.safe_globals([Pair, Phase, Progress]):
        manager.save(1, saved)
    with pytest.raises(StateMismatchError, match="Pair, and no live value has that class"):
        manager.restore(state)
    with torch.serialization.safe_globals([Pair, Phase, Progress]):
        manager.restore(state)
    assert_same(state, saved)


def test_a_class_that_was_renamed_or_gained_a_field_or_is_read_as_a_dict(manager):
    manager.save(1, {"progress": Progress(4)})
    later = dataclasses.make_dataclass("Later", [("tokens", int, 0), ("inner", object, None), ("epochs", int, 9)])()
    with pytest.warns(CheckpointWarning, match=r"keep their present values: state\['progress'\]\['epochs'\]"):
        manager.restore({"progress": later})
    manager.restore({"progress": (as_dict := {})})
    assert (later.tokens, later.epochs, as_dict) == (4, 9, {"tokens": 4, "inner": None})


def test_ckptkits_own_classes_open_under_the_names_that_a_release_stored(manager, monkeypatch):
    state = {"best": manager.save(1, {}), "rule": ckptkit.Best("loss", "min")}
    with monkeypatch.context() as earlier:
        earlier.setattr(ckptkit.Checkpoint, "__module__", "ckptkit.catalog.records")
        earlier.setattr(ckptkit.Best, "__module__", "ckptkit.catalog.rules")
        manager.save(2, state)
    with torch.serialization.safe_globals([ckptkit.Checkpoint, ckptkit.Best]):
        manager.restore(restored := {"best": None, "rule": None})
    assert restored == state


@dataclasses.dataclass
class Summary:
    loss: float


@dataclasses.dataclass
class Standing:
    best: "Summary | None" = None


def test_a_field_that_starts_as_none_gets_its_class_from_its_annotation(manager):
    manager.save(1, {"standing": Standing(Summary(0.5))})
    manager.restore({"standing": (standing := Standing())})
    assert standing == Standing(Summary(0.5))
