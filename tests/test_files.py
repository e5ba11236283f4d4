"""Tensor files as others write them, as parity writes them, and damaged."""

import io
import json
import subprocess
import sys
import zipfile

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from numpy.lib import format as npy

import parity
from parity.errors import InputError
from parity.files import fortran, open_flat

SUFFIXES = [".safetensors", ".npz"]
DTYPES = (
    "bool uint8 int16 int64 float16 bfloat16 float32 float64 complex64 "
    "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e8m0fnu"
)


def noise(dtype, shape=(3, 5)):
    """Any bits, NaNs with payloads among them."""
    dtype = jnp.dtype(dtype)
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.random.default_rng(0).integers(0, 2 if dtype.kind == "b" else 256, size, np.uint8)
    return raw.view(dtype).reshape(shape)


TREE = {
    "state": {3: {"step": np.array(7, "float32"), "buffer": None}, "3.": {}},
    "groups": [{"lr": 0.1 + 0.2, "betas": (-0.0, float("inf")), "params": [3], "none": []}],
    "text": "naïve\n<b>",
    "flags": (True, 1, 1.0, 2**70, float("nan")),
    "dtypes": {name: noise(name) for name in DTYPES.split()},
    "empty": np.zeros((0, 4), "float32"),
    "channels_last": noise("bfloat16", (2, 4, 5, 3)).transpose(0, 3, 1, 2),
}


def described(tree):
    if isinstance(tree, dict):
        return [(repr(key), described(x)) for key, x in tree.items()]
    if isinstance(tree, list | tuple):
        return type(tree), list(map(described, tree))
    if isinstance(tree, np.ndarray):
        return tree.dtype, tree.shape, tree.size and tree.strides, tree.tobytes()
    return repr(tree)


def read_all(path):
    with open_flat(path) as flat:
        return {name: np.concatenate([*x.chunks(7)] or [[]]) for name, x in flat.items()}


def refused(path, cause):
    with pytest.raises(InputError, match=cause) as caught:
        read_all(path)
    assert str(caught.value).startswith(f"{path}: ")
    assert str(caught.value).isprintable()


def check_round_trip(path):
    parity.save(path, TREE)
    assert described(parity.load(path)) == described(TREE)
    with open_flat(path) as flat:
        plain = {name: (x.dtype.name, repr(x.value)) for name, x in flat.items() if x.plain}
        pieces = list(flat["channels_last"].chunks(50))
    assert [len(piece) for piece in pieces] == [50, 50, 20]
    assert b"".join(piece.tobytes() for piece in pieces) == TREE["channels_last"].tobytes()
    assert len(plain) == 13
    assert plain["groups/0/lr"] == ("float64", "0.30000000000000004")
    assert plain["groups/0/params/0"] == ("int64", "3")
    assert plain["state/3/buffer"] == ("object", "None")
    assert plain["groups/0/none"] == ("object", "[]")


def check_damage(path):
    """Each cut is an error; a changed byte may go unseen, but never ends in a traceback."""
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for length in rng.integers(1, len(whole), 30):
        path.write_bytes(whole[:length])
        refused(path, "truncated|not a file|limit")
    messages = []
    for position, byte in rng.integers(0, [len(whole), 256], (200, 2)).tolist():
        path.write_bytes(whole[:position] + bytes([byte]) + whole[position + 1 :])
        try:
            read_all(path)
        except InputError as error:
            messages.append(str(error))
    assert messages
    assert all(text.startswith(f"{path}: ") and text.isprintable() for text in messages)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_tree_survives(tmp_path, suffix):
    check_round_trip(tmp_path / f"tree{suffix}")


def test_version_1_stays_readable(tmp_path):
    node = {"array": "0", "memory_order": [1, 0]}
    tree = {"dict": [[0, node], ["x", {"tuple": [{"float": "-inf"}, [None, 1, 0.5]]}]]}
    metadata = {"parity_tree": "1", "tree": json.dumps(tree)}
    array = noise("float8_e5m2")
    safetensors.numpy.save_file({"0": array}, tmp_path / "a.safetensors", metadata)
    np.savez(tmp_path / "a.npz", **{"0": array.view("V1")})
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.writestr("__parity__.json", json.dumps(metadata | {"dtypes": {"0": "float8_e5m2"}}))
    expected = {0: np.asfortranarray(array), "x": (-np.inf, [None, 1, 0.5])}
    for suffix in SUFFIXES:
        assert described(parity.load(tmp_path / f"a{suffix}")) == described(expected)


def test_files_of_others_are_flat_dicts(tmp_path):
    arrays = {"a/b": noise("bfloat16"), "c": noise("int64", ())}
    safetensors.numpy.save_file(arrays, tmp_path / "a.safetensors", {"format": "pt"})
    np.savez_compressed(tmp_path / "a.npz", **arrays, text="hello")
    assert described(parity.load(tmp_path / "a.safetensors")) == described(arrays)
    assert described(parity.load(tmp_path / "a.npz")) == described(arrays | {"text": "hello"})


@pytest.mark.parametrize("shape", [(), (0, 3), (23,), (2, 90), (90, 2), (5, 1, 7, 3)])
@pytest.mark.parametrize("dtype", ["<f4", ">f8", ml_dtypes.bfloat16])
@pytest.mark.parametrize("order", "CF")
def test_numpys_orders_stream_in_c_order(tmp_path, monkeypatch, shape, dtype, order):
    monkeypatch.setattr(fortran, "BLOCK_BYTES", 100)
    monkeypatch.setattr(fortran, "WINDOW_BYTES", 40)
    expected = np.arange(np.prod(shape)).astype(np.dtype(dtype).newbyteorder("="))
    array = np.array(expected.reshape(shape), dtype, order=order)
    np.save(tmp_path / "a.npy", array)
    np.savez_compressed(tmp_path / "a.npz", array=array)
    for name in ("a.npy", "a.npz"):
        with open_flat(tmp_path / name) as flat:
            assert (flat["array"].shape, flat["array"].dtype) == (shape, expected.dtype)
            found = [piece.tobytes() for piece in flat["array"].chunks(7)]
        assert found == [expected[i : i + 7].tobytes() for i in range(0, expected.size, 7)]


def test_numpys_float8_is_read_as_itself_or_refused_as_ambiguous(tmp_path):
    for name in (name for name in ml_dtypes.__all__ if name.startswith("float8")):
        np.save(tmp_path / "a.npy", array := noise(name))
        np.savez(tmp_path / "a.npz", x=array)
        if name == "float8_e5m2":
            assert described(parity.load(tmp_path / "a.npy")) == described(array)
            assert described(parity.load(tmp_path / "a.npz")) == described({"x": array})
        else:
            refused(tmp_path / "a.npy", "'array' is raw bytes")


def npy_header(shape, descr="<f4", fortran_order=False):
    file = io.BytesIO()
    npy.write_array_header_1_0(
        file, {"descr": descr, "fortran_order": fortran_order, "shape": shape}
    )
    return file.getvalue()


def safetensors_header(shape, length, dtype="F32"):
    text = json.dumps({"x": {"dtype": dtype, "shape": shape, "data_offsets": [0, length]}}).encode()
    return len(text).to_bytes(8, "little") + text


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_streaming_leaves_nothing_resident(tmp_path):
    shape, length = (2**13, 2**12), 2**27
    headers = {
        "a.safetensors": safetensors_header(shape, length),
        "c.npy": npy_header(shape),
        "f.npy": npy_header(shape, fortran_order=True),
    }
    for name, header in headers.items():
        with (tmp_path / name).open("wb") as file:
            file.truncate(file.write(header) + length)
    script = (
        "import sys; from parity.files import fortran, open_flat\n"
        "fortran.BLOCK_BYTES, fortran.WINDOW_BYTES = 2**24, 2**22\n"
        "peak = lambda: int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])\n"
        "before = peak()\n"
        "for path in sys.argv[1:]:\n"
        "    with open_flat(path) as flat:\n"
        "        print(sum(c.nbytes for x in flat.values() for c in x.chunks(2**18)))\n"
        "assert not {'jax', 'torch'} & sys.modules.keys()\n"
        "print(peak() - before)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, *tmp_path.iterdir()])
    *lengths, growth_in_kb = map(int, output.split())
    assert lengths == [length] * 3
    assert growth_in_kb * 1024 < length / 2


def saved_by(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


def zipped(name, content):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return file.getvalue()


def with_tree(tree, version="1"):
    return safetensors.numpy.save({"x": np.ones(1)}, {"parity_tree": version, "tree": tree})


BAD_FILES = [
    ("a.npz", None, "no such file"),
    ("a.npy", b"", "empty"),
    ("a.csv", b"1,2", "must end in .safetensors"),
    ("a.safetensors", b"version https://git-lfs.github.com/spec/v1", "not a safetensors file"),
    ("a.npy", b"<html></html>", "not in NumPy's format"),
    ("a.npz", b"<html></html>", "not a zip archive"),
    ("a.pt", b"<html></html>", "not a file of torch.save"),
    ("a.npz", zipped("\x1b[2J.txt", "hello"), "not an .npz file"),
    ("a.safetensors", (2**60).to_bytes(8, "little") + b"{}", "limit is 100,000,000"),
    ("a.safetensors", safetensors_header([2**40], 2**42), "truncated"),
    ("a.safetensors", safetensors_header([2], 1, "F4") + b"\0", "packed dtype F4"),
    ("a.npy", b"\x93NUMPY\2\0\xff\xff\xff\xff", "limit is 10,000"),
    ("a.npy", npy_header((2**40, 2**40)), "limit for a tensor is 1 TiB"),
    ("a.npz", zipped("x.npy", npy_header((2**30,))), "'x' needs 4,294,967,296 bytes and has 0"),
    ("a.npy", saved_by(np.save, np.ones(1)) * 2, "more data than one array"),
    ("a.npy", saved_by(np.save, {"a": 1}), "pickled objects"),
    ("a.npz", saved_by(np.savez, x=np.array([None])), "'x' holds pickled objects"),
    ("a.npy", saved_by(np.save, noise("float8_e4m3fn")), "every float8 but e5m2 alike"),
    ("a.npy", saved_by(np.save, np.zeros(1, "i1,i1")), "neither numbers nor text"),
    ("a.safetensors", with_tree("null", "2"), "format 2 is newer"),
    ("a.safetensors", with_tree("null"), "'x' has no place"),
    ("a.safetensors", with_tree('{"array": "y"}'), "'y' is missing"),
    ("a.safetensors", with_tree("[" * 100_000), "nested too deeply|damaged tree"),
    ("a.safetensors", with_tree('{"dict": [[0, {"array": "x"}], ["0", 1]]}'), "the name '0'"),
]


@pytest.mark.parametrize(("name", "content", "cause"), BAD_FILES, ids=[x[2] for x in BAD_FILES])
def test_a_bad_file_gets_one_line(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    refused(tmp_path / name, cause)


@pytest.mark.parametrize("name", ["a.safetensors", "a.npz", "compressed.npz", "a.npy"])
def test_damage_gets_one_line(tmp_path, name):
    write = {"a.npy": np.save, "compressed.npz": np.savez_compressed}.get(name)
    (write or parity.save)(tmp_path / name, noise("f4") if write else {"a": [noise("bfloat16"), 1]})
    check_damage(tmp_path / name)


def test_without_torch_the_error_says_so(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "a.pt").write_bytes(zipped("a/data.pkl", ""))
    refused(tmp_path / "a.pt", "need torch")


@pytest.mark.parametrize(
    ("name", "tree", "cause"),
    [
        ("a.npz", {"a": {"b": np.ones(1)}, "a/b": np.ones(1)}, "the name 'a/b'"),
        ("a.npz", {"a": [print]}, "'a/0' is a builtin_function_or_method"),
        ("a.npz", {0.5: 1}, "the key 0.5"),
        ("a.npz", {"a": {1}}, "'a' is a set, which only a .pt file"),
        ("a.npz", {"a\0b": np.ones(1)}, "cannot be a name"),
        ("a.safetensors", {"a": np.ones(1, "complex128")}, "which safetensors lacks"),
        ("a.npy", np.ones(1), "use .npz"),
    ],
)
def test_a_failed_save_leaves_the_old_file(tmp_path, name, tree, cause):
    (path := tmp_path / name).write_text("old")
    with pytest.raises(InputError, match=cause):
        parity.save(path, tree)
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]
