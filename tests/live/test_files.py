import argparse
import collections
import datetime
import pathlib
import pickle
import random
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

import parity
from parity.files import open_flat
from tests.live.helpers import to_numpy
from tests.test_files import check_damage, check_round_trip, described, noise, refused


def save(tree, path, protocol=2, is_zip=True):
    torch.save(tree, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)


def test_a_tree_survives(tmp_path):
    check_round_trip(tmp_path / "tree.pt")


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("is_zip", [True, False])
def test_damage_gets_one_line(tmp_path, is_zip, protocol):
    tree = {"a": [torch.ones(3, 5), 0.5, np.ones(2)]}
    save(tree, tmp_path / "a.pt", protocol, is_zip)
    check_damage(tmp_path / "a.pt")


def test_each_of_torchs_ways_to_save_reads_alike(tmp_path):
    base = torch.randn(4, 6).bfloat16()
    tensors = {"part": base[1:3, ::2], "weight": torch.nn.Parameter(base)}
    torch.save(tensors, tmp_path / "a.pth")
    torch.save(tensors, tmp_path / "old.bin", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(
        tensors | {"part": base[1:3, ::2].clone()}, tmp_path / "a.safetensors"
    )
    with (
        zipfile.ZipFile(tmp_path / "a.pth") as source,
        zipfile.ZipFile(tmp_path / "repacked.pt", "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name))
    expected = {name: np.ascontiguousarray(to_numpy(x)) for name, x in tensors.items()}
    for path in tmp_path.iterdir():
        assert described(parity.load(path)) == described(expected), path


def training_checkpoint():
    """What is saved, and what it is read as."""
    generator, legacy = np.random.default_rng(0), np.random.RandomState(0)
    layer, noon = torch.nn.Linear(3, 2).bfloat16(), datetime.datetime(2020, 1, 2, 12)
    arrays = [noise("bfloat16"), noise("float8_e5m2"), noise("f4").T, np.zeros((0, 2), "bool")]
    arrays.append(noise("f4", (2, 3, 4)).transpose(1, 2, 0))
    same = [random.Random(0).getstate(), legacy.get_state(), generator.bit_generator.state]
    same += [*arrays[:-1], b"\0\xff", b"", 1j, "naïve", "torch", set(range(2000))]
    pairs = [
        (layer.state_dict(), {name: to_numpy(x) for name, x in layer.state_dict().items()}),
        (np.float64(0.1), 0.1),
        (np.float32(0.1), np.array(0.1, "float32")),
        (np.int64(3), np.array(3)),
        (np.True_, np.array(True)),
        (np.array([1.5], ">f4"), np.array([1.5], "float32")),
        (np.array(["cat", "é"]), ["cat", "é"]),
        (np.str_("cat"), "cat"),
        ({np.int64(7): np.dtype("f2")}, {7: "float16"}),
        (torch.__version__, str(torch.__version__)),
        (generator, generator.bit_generator.state),
        (legacy, legacy.get_state(legacy=False)),
        (argparse.Namespace(lr=0.1, out=pathlib.Path("/a/b")), {"lr": 0.1, "out": "/a/b"}),
        (collections.defaultdict(list, loss=[0.5]), {"loss": [0.5]}),
        (collections.deque([1, 2], 5), [1, 2]),
        (frozenset({(1, "a")}), {(1, "a")}),
        (noon.replace(tzinfo=datetime.UTC), "2020-01-02 12:00:00+00:00"),
        (datetime.timedelta(minutes=1), 60.0),
        (range(3), "range(0, 3)"),
        *zip(same, same, strict=True),
    ]
    return map(list, zip(*pairs, strict=True)), arrays[-1]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("is_zip", [True, False])
def test_what_a_training_checkpoint_holds_is_read_and_saved_again(tmp_path, is_zip, protocol):
    (saved, expected), permuted = training_checkpoint()
    save([saved, permuted], tmp_path / "a.pt", protocol, is_zip)
    found, array = parity.load(tmp_path / "a.pt")
    assert described(found) == described(expected)
    assert array.tobytes() == permuted.tobytes()
    parity.save(tmp_path / "b.pt", found)
    assert described(parity.load(tmp_path / "b.pt")) == described(expected)


def test_the_callers_allowed_classes_neither_interfere_nor_change(tmp_path):
    save(np.ones(2), tmp_path / "a.pt")
    with torch.serialization.safe_globals([np.dtype, np.ndarray, np.ones(1).__reduce__()[0]]):
        before = set(torch.serialization.get_safe_globals())
        assert parity.load(tmp_path / "a.pt").tolist() == [1, 1]
        assert set(torch.serialization.get_safe_globals()) == before


def test_sets_are_compared_without_their_order(tmp_path):
    sets = {"a": {0, 8}, "b": set([8, 0]), "c": {0, 9}}  # noqa: C405
    assert list(sets["a"]) != list(sets["b"])
    save(sets, tmp_path / "a.pt")
    with open_flat(tmp_path / "a.pt") as flat:
        assert [repr(x.value) for x in flat.values()] == ["{0, 8}", "{0, 8}", "{0, 9}"]


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_plain_pickle_is_named(tmp_path, protocol):
    (tmp_path / "a.pt").write_bytes(pickle.dumps({"a": 1}, protocol))
    refused(tmp_path / "a.pt", "a pickle, but not a file of torch.save")


def looped():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: print, "holds a pickled print"),
        (lambda: torch.nn.Linear(1, 1), "holds a pickled torch.nn.modules.linear.Linear"),
        (lambda: np.array([None]), "a NumPy array of object"),
        (lambda: np.zeros(1, "i1,O"), "which is not numbers or text"),
        (lambda: list, "'x' is a function"),
        (lambda: torch.ones(1).expand(2**50), "limit for a tensor is 1 TiB"),
        (lambda: torch.ones(1).to_sparse(), "'x' is a sparse"),
        (lambda: torch.ones(1, device="meta"), "'x' is a meta tensor"),
        (lambda: {torch.ones(1)}, "is a set of more than numbers"),
        (looped, "contains itself"),
    ],
)
@pytest.mark.parametrize("protocol", [2, 4])
def test_only_tensors_and_plain_values_are_loaded(tmp_path, make, cause, protocol):
    save({"x": make()}, tmp_path / "a.pt", protocol)
    refused(tmp_path / "a.pt", cause)
