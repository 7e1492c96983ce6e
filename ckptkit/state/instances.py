"""Instances of the user's own classes that are stored by their attributes: dataclasses, configs, enums and the like.

No class is ever imported by a name from a file. It comes from a live value, or from torch's allow-list.
"""

import copy
import dataclasses
import enum
import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import torch

from ckptkit.state.libraries import loaded_class

Kind = Literal["enum", "namedtuple", "dataclass", "attrs", "pydantic", "omegaconf", "transformers"]

_LIBRARY_BASES: dict[tuple[str, str], Kind] = {
    ("pydantic.main", "BaseModel"): "pydantic",
    ("omegaconf.base", "Container"): "omegaconf",
    ("transformers.configuration_utils", "PretrainedConfig"): "transformers",
    ("transformers.generation.configuration_utils", "GenerationConfig"): "transformers",
}
_LIBRARY_CODE = ("builtins", "dataclasses", "attr.", "pydantic.", "omegaconf.", "transformers.")
_FIELDS_GIVEN = "__pydantic_fields_set__"

_MOVED = {
    "ckptkit.catalog.records.Checkpoint": "ckptkit.run.records.Checkpoint",
    "ckptkit.mirror.place.Mirror": "ckptkit.run.mirror.Mirror",
    **{f"ckptkit.catalog.rules.{name}": f"ckptkit.run.rules.{name}" for name in ("Best", "Every", "Last")},
}
"""ckptkit's own classes, by the names that they have in stored checkpoints."""


@dataclass
class SavedInstance:
    """An instance as it was saved, before it has a class again."""

    class_name: str
    state: Any
    """Its attributes by name; or what its own `__getstate__` gave; or an OmegaConf's plain container."""
    is_opaque: bool = False
    """Whether `state` can only be taken as a whole."""


def kind_of(cls: Any) -> Kind | None:
    """The kind of a class that is stored by its attributes. None for any other."""
    return _find_kind(cls)


@lru_cache(maxsize=1024)
def _find_kind(cls: type) -> Kind | None:
    if issubclass(cls, enum.Enum):
        return "enum"
    for name, kind in _LIBRARY_BASES.items():
        if (base := loaded_class(*name)) is not None and issubclass(cls, base):
            return kind
    if _has_own(cls, "__reduce__") or _has_own(cls, "__reduce_ex__") or cls is SavedInstance:
        return None
    if issubclass(cls, tuple):
        return "namedtuple" if hasattr(cls, "_fields") and hasattr(cls, "_make") else None
    if issubclass(cls, Mapping | list | set | torch.Tensor | BaseException):  # its contents are not in its attributes
        return None
    return "dataclass" if dataclasses.is_dataclass(cls) else "attrs" if hasattr(cls, "__attrs_attrs__") else None


def name_of(cls: type) -> str:
    return cls.__qualname__ if cls.__module__ == "builtins" else f"{cls.__module__}.{cls.__qualname__}"


def allowed_classes() -> dict[str, type]:
    """The classes that the program has given to `torch.serialization.add_safe_globals`, by name."""
    pairs = (each if isinstance(each, tuple) else (each, None) for each in torch.serialization.get_safe_globals())
    allowed = {name: cls for cls, alias in pairs if isinstance(cls, type) for name in (name_of(cls), alias) if name}
    return allowed | {stored: allowed[name] for stored, name in _MOVED.items() if name in allowed}


def is_ordinary(cls: type) -> bool:
    """Whether all that an instance holds lies in its attributes, as with any class that is written in Python alone."""
    return cls.__new__ is object.__new__  # type: ignore[comparison-overlap]


def is_opaque(cls: type) -> bool:
    return kind_of(cls) in ("enum", "omegaconf") or _has_own(cls, "__getstate__")


def is_frozen(value: Any) -> bool:
    """Whether a restore must put a new instance in its place."""
    cls, kind = type(value), kind_of(type(value))
    if kind == "pydantic":
        return bool(cls.model_config.get("frozen"))
    if kind == "omegaconf":
        return bool(_omegaconf().OmegaConf.is_readonly(value))
    if kind == "attrs":
        return getattr(cls.__setattr__, "__name__", "") == "_frozen_setattrs"
    return kind in ("enum", "namedtuple") or (kind == "dataclass" and cls.__dataclass_params__.frozen)


def take_apart(value: Any) -> SavedInstance:
    cls, kind = type(value), kind_of(type(value))
    if kind == "enum":
        is_plain = type(value.value) in (bool, int, float, str)
        state: Any = {"name": value.name, **({"value": value.value} if is_plain else {})}
    elif kind == "omegaconf":
        state = _omegaconf().OmegaConf.to_container(value, resolve=False)
    else:
        state = value.__getstate__() if is_opaque(cls) else attributes_of(value)
    return SavedInstance(name_of(cls), state, is_opaque(cls))


def attributes_of(value: Any) -> dict[str, Any]:
    """A new dict, whose values are the instance's own."""
    cls, kind = type(value), kind_of(type(value))
    if kind == "namedtuple":
        return dict(zip(cls._fields, value, strict=True))
    if kind == "pydantic":
        others = {**(value.__pydantic_extra__ or {}), **(value.__pydantic_private__ or {})}
        return {**vars(value), **others, _FIELDS_GIVEN: sorted(value.model_fields_set)}
    fields = cls.__attrs_attrs__ if kind == "attrs" else dataclasses.fields(cls) if kind == "dataclass" else ()
    names = [each.name for each in fields] if kind else _slots_of(cls)
    in_slots = {name: getattr(value, name) for name in names if hasattr(value, name)}
    return in_slots | getattr(value, "__dict__", {})


def _slots_of(cls: type) -> list[str]:
    return [name for base in cls.__mro__ for name, each in vars(base).items() if inspect.ismemberdescriptor(each)]


def as_plain(saved: SavedInstance) -> Any:
    """What stands for an instance whose class is not at hand."""
    if saved.is_opaque:
        return saved.state
    return {name: value for name, value in saved.state.items() if name != _FIELDS_GIVEN}


def build(cls: Any, saved: SavedInstance, like: Any = None) -> Any:
    """A new instance. What the saved one lacks is taken from `like`. No constructor runs, as with pickle."""
    kind = kind_of(cls)
    if kind == "enum":
        name = saved.state["name"]
        return cls[name] if name in cls.__members__ else cls(saved.state["value"])
    if kind == "namedtuple":
        present = cls._field_defaults if like is None else attributes_of(like)
        return cls._make({**present, **saved.state}[name] for name in cls._fields)
    if kind == "omegaconf":
        made = _omegaconf().OmegaConf.create(type(saved.state)()) if like is None else copy.deepcopy(like)
    elif kind == "pydantic":
        made = cls.model_construct() if like is None else copy.copy(like)
    else:
        made = object.__new__(cls)
        fill(made, SavedInstance(saved.class_name, {} if like is None or saved.is_opaque else attributes_of(like)))
    fill(made, saved)
    return made


def fill(value: Any, saved: SavedInstance) -> None:
    """Give an instance the saved attributes, past any validation or freezing."""
    kind = kind_of(type(value))
    if kind == "omegaconf":
        _fill_omegaconf(value, saved.state)
    elif saved.is_opaque and hasattr(value, "__setstate__"):
        value.__setstate__(saved.state)
    else:
        for name, attribute in saved.state.items():
            if kind == "pydantic":
                _set_on_pydantic(value, name, attribute)
            elif inspect.ismemberdescriptor(getattr(type(value), name, None)):  # a slot
                object.__setattr__(value, name, attribute)
            elif hasattr(value, "__dict__"):
                vars(value)[name] = attribute


def _set_on_pydantic(value: Any, name: str, attribute: Any) -> None:
    if name == _FIELDS_GIVEN:
        object.__setattr__(value, name, set(attribute))
    elif name in type(value).__private_attributes__:
        value.__pydantic_private__[name] = attribute
    elif name in type(value).model_fields:
        vars(value)[name] = attribute
    elif value.__pydantic_extra__ is not None:
        value.__pydantic_extra__[name] = attribute


def _fill_omegaconf(config: Any, saved: Any) -> None:
    """Fill a config in place at every level, so that a part which the script holds on to is restored too."""
    library = _omegaconf()
    present = library.OmegaConf.to_container(config, resolve=False)
    with library.flag_override(config, ["readonly", "struct"], False):
        if isinstance(saved, list):
            config.clear()
            config.extend(saved)
            return
        for key in present.keys() - saved.keys():
            del config[key]
        for key, value in saved.items():
            if type(value) in (dict, list) and type(present.get(key)) is type(value):
                _fill_omegaconf(config[key], value)
            else:
                config[key] = value


def _omegaconf() -> Any:
    return sys.modules["omegaconf"]


def _has_own(cls: type, method: str) -> bool:
    """Whether the user wrote this method, and not Python or the library that made the class."""
    module = getattr(getattr(cls, method, None), "__module__", None) or "builtins"
    code = getattr(getattr(cls, method, None), "__code__", None)
    # attrs gives the methods that it generates the class's own module.
    is_generated = code is not None and code.co_name.startswith("slots_")
    return not (module.startswith(_LIBRARY_CODE) or module == "enum" or is_generated)
