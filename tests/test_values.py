"""Plain data comes back as it went in, or is refused at save time."""

import dataclasses
import enum
import math
import random
import tempfile
import threading
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st
from safetensors.torch import load_file
from torch import nn

import ckptkit
from ckptkit import CheckpointManager, CheckpointWarning, UnsupportedStateError
from ckptkit.run.formats import tree
from ckptkit.state.devices.memory import DTYPES
from tests.support import assert_same, step_dirs

ODD_DTYPES = [
    vars(torch)[name]
    for name in ("complex128", "complex32", "float8_e8m0fnu", "float4_e2m1fn_x2")
    if name in vars(torch)
]
pytestmark = pytest.mark.filterwarnings("ignore:.*(ComplexHalf|Sparse|quantize|nested tensors)")


def random_tensor(shape, dtype, seed=0):
    count = math.prod(shape) * dtype.itemsize
    raw = torch.randint(2 if dtype is torch.bool else 256, (count,), generator=torch.Generator().manual_seed(seed))
    return raw.to(torch.uint8).view(dtype).reshape(shape) if count else torch.empty(shape, dtype=dtype)


VALUES = {
    "int keys": lambda: {0: "a", "0": "b", (1, 2): None, None: 1, 1.5: 2, b"k": 3, np.int64(4): 5},
    "node lookalikes": lambda: {"type": "tensor", "name": 5, "map": {"type": "tensor"}},
    "floats": lambda: [math.inf, -math.inf, math.nan, -0.0, 5e-324, 1e22, 3.0],
    "ints": lambda: [2**127 + 1, -(2**64), 10**5000, True, 0],
    "text": lambda: ["é\x00\ud800", '"\\[[{', {"\udc80": torch.ones(1), "__metadata__": torch.ones(1)}],
    "bytes": lambda: [b"", b"\xff" * 10_000, bytearray(b"ab"), bytearray(1000)],
    "collections": lambda: [(), (1, [2]), {1, "a"}, frozenset({(1, 2)}), deque([1], maxlen=3), Counter([2, 2, 5])],
    "mappings": lambda: [OrderedDict(b=1, a=2), defaultdict(list, a=[1]), defaultdict(None), {}],
    "namespaces": lambda: [Namespace(lr=0.1, out=Path("a/b")), SimpleNamespace(inner=Namespace())],
    "numbers": lambda: [complex(math.inf, -1), Decimal("1.10"), Fraction(1, 3), range(1, 9, 2), slice(None, 3)],
    "times": lambda: [date(2020, 1, 2), datetime(2020, 1, 2, 3, tzinfo=timezone.utc), timedelta(1, 2, 3)],
    "paths": lambda: [Path("/a b/é"), PureWindowsPath("C:/x")],
    "torch constants": lambda: [torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3]), torch.channels_last],
    "torch version": lambda: torch.__version__,
    "numpy scalars": lambda: [
        np.float64(0.1),
        np.float16(2),
        np.bool_(True),
        np.str_("é"),
        np.str_(""),
        np.dtype("i2"),
    ],
    "numpy arrays": lambda: [
        np.arange(6).reshape(2, 3).T,
        np.arange(5)[::-1],
        np.array(3.0),
        np.zeros((0, 2)),
        np.broadcast_to(1.0, (2, 2)),
        np.array(["a", "bc"]),
        np.arange(3, dtype=">u4"),
        np.array(["2020-01-01"], dtype="datetime64[D]"),
        np.zeros(200, dtype=[("a", "f4"), ("b", "i2", (2,))]),
        np.ones(2, dtype=np.complex128),
    ],
    "dtypes": lambda: [random_tensor((3, 5), dtype).T for dtype in [*DTYPES.values(), *ODD_DTYPES[:3]]],
    "packed floats": lambda: random_tensor((3, 5), ODD_DTYPES[-1]),
    "0-d and empty": lambda: [torch.tensor(1.5), torch.tensor(1j, dtype=torch.complex128), torch.ones(0, 3)],
    "views": lambda: [torch.arange(10)[3::2], torch.ones(1).expand(3, 4), torch.arange(24).view(2, 3, 4)[:, 1]],
    "lazy conj and neg": lambda: [torch.tensor([1 + 2j]).conj(), torch.tensor([1 + 2j, 3j]).conj().imag],
    "grad flags": lambda: [
        nn.Parameter(torch.ones(2)),
        nn.Parameter(torch.ones(2), False),
        torch.ones(1).requires_grad_(),
    ],
    "sparse": lambda: [
        torch.eye(3).to_sparse(),
        torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,)),
        torch.eye(3).to_sparse_csr(),
    ],
    "quantized": lambda: torch.quantize_per_tensor(torch.arange(4.0), 0.5, 1, torch.qint8),
    "colliding names": lambda: {"a/b": torch.ones(1), "a": {"b": torch.zeros(1)}, "a.b": torch.ones(2)},
}


@pytest.mark.parametrize("entry", ["value", "model"])
@pytest.mark.parametrize("name", VALUES)
@pytest.mark.filterwarnings("ignore:.*has NaN:ckptkit.CheckpointWarning")
def test_round_trip(manager, name, entry):
    state = {entry: VALUES[name]()}
    checkpoint = manager.save(1, state)
    assert_same(manager.load(), state)
    target = {entry: None}
    manager.restore(target)
    assert_same(target, state)
    for file in Path(checkpoint.path).glob("*.safetensors"):
        load_file(file)


def tensors():
    def build(shape, dtype, seed, transposed):
        tensor = random_tensor(shape, dtype, seed)
        return tensor.transpose(0, -1) if transposed else tensor

    shapes = st.lists(st.integers(0, 4), max_size=4).map(tuple)
    return st.builds(
        build, shapes, st.sampled_from([*DTYPES.values(), torch.complex128]), st.integers(0, 9), st.booleans()
    )


KEYS = st.one_of(st.text(max_size=4), st.integers(), st.none(), st.binary(max_size=2), st.tuples(st.integers()))
ARRAYS = numpy_st.arrays(numpy_st.scalar_dtypes(), numpy_st.array_shapes(min_dims=0, min_side=0, max_side=3))
STATES = st.recursive(
    st.one_of(
        KEYS, st.floats(), st.booleans(), st.complex_numbers(), st.frozensets(KEYS), tensors(), tensors(), ARRAYS
    ),
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.lists(inner, max_size=4).map(deque),
        st.dictionaries(KEYS, inner, max_size=4),
        st.dictionaries(KEYS, inner, max_size=4).map(OrderedDict),
    ),
    max_leaves=12,
)


@given(weights=STATES, other=STATES, background=st.booleans())
@settings(max_examples=200)
@pytest.mark.filterwarnings("ignore:.*has NaN:ckptkit.CheckpointWarning")
def test_any_state_round_trips(weights, other, background):
    state = {"other": other, "model": weights}
    with tempfile.TemporaryDirectory() as directory, CheckpointManager(directory) as manager:
        checkpoint = manager.save_async(1, state).result() if background else manager.save(1, state)
        assert_same(manager.load(), state)
        target = manager.load()
        manager.restore(target)
        assert_same(target, state)
        load_file(Path(checkpoint.path, "model.safetensors"))


@pytest.mark.parametrize("shape", [(3, 1_000_003), (5, 7, 11, 6007), (2_500_001, 2)])
def test_strided_tensors_that_span_blocks_keep_values_and_strides(manager, shape):
    dense = torch.arange(math.prod(shape), dtype=torch.int32).view(shape[::-1]).permute(*range(len(shape))[::-1])
    manager.save(1, {"shifts the rest": torch.ones(3), "dense": dense, "gappy": dense[..., ::2]})
    loaded = manager.load()
    assert torch.equal(loaded["dense"], dense)
    assert loaded["dense"].stride() == dense.stride()
    assert torch.equal(loaded["gappy"], dense[..., ::2])


def test_loaded_tensors_own_their_memory_and_only_ties_are_shared(manager):
    base = torch.arange(8.0)
    checkpoint = manager.save(1, {"a": base, "tied": base.detach(), "part": base[:4], "equal": base.clone()})
    loaded = manager.load()
    assert loaded["tied"] is loaded["a"]
    assert loaded["part"].untyped_storage().nbytes() == 16
    assert loaded["equal"].data_ptr() != loaded["a"].data_ptr()
    assert base.untyped_storage().resizable()
    assert "tied" not in load_file(Path(checkpoint.path, "state.safetensors"))


def test_generators_go_on_where_they_were(manager):
    def generators(seed):
        return [
            torch.Generator().manual_seed(seed),
            random.Random(seed),
            np.random.RandomState(seed),
            np.random.default_rng(seed),
        ]

    def draw(all_four):
        return [
            torch.rand(1, generator=all_four[0]).item(),
            all_four[1].gauss(0, 1),
            all_four[2].randn(),
            all_four[3].random(),
        ]

    saved, target = generators(1), generators(2)
    draw(saved)
    manager.save(1, {"generators": saved})
    expected = draw(saved)
    manager.restore({"generators": list(target)})
    assert draw(target) == expected
    assert draw(manager.load()["generators"]) == expected


@dataclasses.dataclass
class Config:
    rate: float


class Phase(enum.Enum):
    WARMUP = 1


Pair = namedtuple("Pair", "left right")


@pytest.mark.parametrize("value", [Config(0.5), Phase.WARMUP, Pair(1, 2)])
def test_a_users_class_needs_to_be_allowed_at_both_ends(manager, run, value):
    with pytest.raises(UnsupportedStateError, match=r"state\['a'\]\[0\].*add_safe_globals"):
        manager.save(1, {"a": [value]})
    manager.save(1, {"a": ["older"]})
    with torch.serialization.safe_globals([type(value)]):
        manager.save(2, {"a": [value], "b": 1})
        assert_same(manager.load(), {"a": [value], "b": 1})
    with pytest.raises(ckptkit.StateMismatchError, match="allow it here too"):
        manager.restore({"a": [], "b": 0})
    with pytest.warns(CheckpointWarning, match="not restored"):
        assert manager.restore({"b": 0}).step == 2


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_code_runs_even_if_the_environment_asks_torch_to(manager, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(UnsupportedStateError):
        manager.save(1, {"a": RunsCode(tmp_path / "ran")})
    assert not (tmp_path / "ran").exists()


def containing_itself():
    value = []
    value += [value, value]
    return value


def with_freed_storage():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: lambda: 1, "function"),
        (threading.Lock, "lock"),
        (lambda: np.array([object()]), "ndarray"),
        (lambda: defaultdict(lambda: 0), "factory"),
        (lambda: torch.ones(2, device="meta"), "meta device"),
        (with_freed_storage, "freed"),
        (containing_itself, "contains itself"),
    ],
)
def test_what_cannot_be_loaded_is_refused_by_key_path_before_anything_is_written(manager, run, make, cause):
    manager.save(1, {"a": 1})
    with pytest.raises(UnsupportedStateError, match=rf"state\['a'\]\['b'\]\[1\].*{cause}"):
        manager.save(2, {"a": {"b": [0, make()]}})
    assert step_dirs(run) == ["step-00000001"]


def test_whatever_depth_can_be_saved_can_be_loaded(manager):
    value = torch.ones(1)
    for _ in range(tree.MAX_DEPTH):
        value = {0: value}
    manager.save(1, {"a": value, "model": value})
    assert_same(manager.load()["a"], value)
    manager.restore({"a": value, "model": value})
    with pytest.raises(UnsupportedStateError, match="deeper than 64"):
        manager.save(2, {"a": [value]})


def test_too_much_json_is_refused_at_save_time(manager, monkeypatch):
    monkeypatch.setattr(tree, "MAX_SIZE", 100_000)
    with pytest.raises(UnsupportedStateError, match="limit of 100,000"):
        manager.save(1, {"a": "x" * 100_000})


def test_map_location(manager):
    manager.save(1, {"a": torch.ones(2)})
    assert manager.load(map_location="meta")["a"].is_meta
    assert manager.load(map_location={"cpu": "meta"})["a"].is_meta
    assert manager.load(map_location=None)["a"].is_cpu
    assert manager.load(map_location=lambda storage, location: storage)["a"].tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="nonsense"):
        manager.load(map_location="nonsense")
