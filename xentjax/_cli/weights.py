"""Reading saved weights one array at a time. Nothing here unpickles, or writes."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np

Arrays = Iterator[tuple[str, np.ndarray]]

_WEIGHT_FILE = re.compile(r".*\.(npy|npz|safetensors|msgpack|flax)|checkpoint_\d+", re.IGNORECASE)
_UNFINISHED = ".orbax-checkpoint-tmp"
_PICKLE = "it is pickled, and unpickling can run any code. Save the weights as safetensors or .npz"
_MSGPACK_MAPS = {*range(0x80, 0x90), 0xDE, 0xDF}
_MSGPACK_LISTS = {*range(0x90, 0xA0), 0xDC, 0xDD}
_MSGPACK_EXTENSIONS = {*range(0xC7, 0xCA), *range(0xD4, 0xD9)}
_MSGPACK_STARTS = _MSGPACK_MAPS | _MSGPACK_LISTS | _MSGPACK_EXTENSIONS
_SAFETENSORS_FLOAT8 = {
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E4M3FNUZ": jnp.float8_e4m3fnuz,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E5M2FNUZ": jnp.float8_e5m2fnuz,
    "F8_E8M0": jnp.float8_e8m0fnu,
}


class Unreadable(Exception):
    """Says why, as a clause that follows "cannot read PATH:"."""


def find_weights(path: Path) -> list[Path]:
    """`path` itself, or the checkpoints and weight files anywhere in a plain folder."""
    if not path.is_dir() or _is_orbax_tree(path):
        return [path]
    found = []
    for child in sorted(path.iterdir(), key=lambda child: (len(child.name), child.name)):
        if child.name.startswith(".") or _UNFINISHED in child.name:
            continue
        if child.is_dir():
            found += [] if _links_upward(child) else find_weights(child)
        elif _WEIGHT_FILE.fullmatch(child.name):
            found.append(child)
    return found


def read_arrays(path: Path) -> Arrays:
    """The name and values of each array. The content, not the extension, gives the format."""
    return _read_orbax(path) if path.is_dir() else _reader_for(path)(path)


def _reader_for(path: Path) -> Callable[[Path], Arrays]:
    if path.exists() and not path.is_file():
        raise Unreadable("it is not a regular file")
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise Unreadable("the file is empty")
    if head.startswith(b"\x93NUMPY"):
        return _read_npy
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _read_npz
    if head[4:9] == b"\0\0\0\0{":
        return _read_safetensors
    if head[0] == 0x80 and len(head) > 1:
        raise Unreadable(_PICKLE)
    if head.startswith(b"version https://git-lfs"):
        raise Unreadable("it is a Git LFS pointer. Fetch the weights with git lfs pull")
    if head[0] in _MSGPACK_STARTS and not head.startswith(b"\x89HDF"):
        return _read_msgpack
    raise Unreadable("it is not a whole Flax msgpack, .npz, .npy or safetensors file")


def _read_npy(path: Path) -> Arrays:
    yield from _numpy_fields(path.stem, np.load(path, mmap_mode="r", allow_pickle=False))


def _read_npz(path: Path) -> Arrays:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        if any(name.endswith(".pkl") for name in archive.files):  # as torch.save writes
            raise Unreadable(_PICKLE)
        for name in archive.files:
            if isinstance(array := archive[name], np.ndarray):
                yield from _numpy_fields(name, array)
            elif f"{name}.npy" in archive.zip.namelist():
                raise Unreadable(f"the header of {name} is damaged")


def _numpy_fields(name: str, array: np.ndarray) -> Arrays:
    if array.dtype.names:
        for field in array.dtype.names:
            yield from _numpy_fields(f"{name}.{field}", array[field])
    elif array.dtype.kind != "V":
        yield name, array
    elif array.dtype.itemsize == 2:  # NumPy saves bfloat16 as two nameless bytes
        yield name, array.view(jnp.bfloat16)
    else:
        raise Unreadable(f"NumPy did not record the dtype of {name}. Save it with Orbax")


def _read_safetensors(path: Path) -> Arrays:
    import safetensors

    with safetensors.safe_open(path, framework="numpy") as file:
        names = file.keys()
        narrow = {name for name in names if file.get_slice(name).get_dtype() in _SAFETENSORS_FLOAT8}
        yield from ((name, file.get_tensor(name)) for name in names if name not in narrow)
    if narrow:  # the library's lazy reader has no float8 for NumPy
        for name, tensor in safetensors.deserialize(path.read_bytes()):
            if name in narrow:
                values = np.frombuffer(tensor["data"], _SAFETENSORS_FLOAT8[tensor["dtype"]])
                yield name, values.reshape(tensor["shape"])


def _read_msgpack(path: Path) -> Arrays:
    import msgpack

    with path.open("rb") as stream, path.open("rb") as file:
        unpacker = msgpack.Unpacker(stream, max_buffer_size=0, strict_map_key=False)
        try:
            yield from _msgpack_value(unpacker, file, ())
        except msgpack.OutOfData:
            raise Unreadable("the file is truncated") from None
        if unpacker.tell() != path.stat().st_size:
            raise Unreadable("it is damaged, or is not Flax msgpack")


def _msgpack_value(unpacker: Any, file: BinaryIO, keys: tuple[Any, ...]) -> Arrays:
    """Walks the nested maps, and hands Flax the bytes of one leaf at a time."""
    from flax import serialization

    start = file.seek(unpacker.tell())
    if _MSGPACK_MAPS.intersection(file.read(1)):
        for _ in range(unpacker.read_map_header()):
            yield from _msgpack_value(unpacker, file, (*keys, unpacker.unpack()))
        return
    unpacker.skip()
    file.seek(start)
    value = serialization.msgpack_restore(file.read(unpacker.tell() - start))
    for inner, leaf in jax.tree.leaves_with_path(value):
        if isinstance(leaf, np.ndarray | np.generic | float | complex):
            yield ".".join(map(str, keys)) + jax.tree_util.keystr(inner), np.asarray(leaf)


def _is_orbax_tree(path: Path) -> bool:
    return any((path / name).exists() for name in ("_METADATA", "_sharding", "manifest.ocdbt"))


def _links_upward(path: Path) -> bool:
    return path.is_symlink() and any(path.samefile(parent) for parent in path.absolute().parents)


def _read_orbax(path: Path) -> Arrays:
    """Reads with TensorStore, Orbax's storage library, which needs no devices and no target."""
    import tensorstore

    path = path.resolve()
    if _UNFINISHED in str(path):
        raise Unreadable("Orbax did not finish saving it")
    layout = json.loads((path / "_METADATA").read_bytes())
    store: dict[str, Any] = {"driver": "file", "path": f"{path}/"}
    if layout.get("use_ocdbt", (path / "manifest.ocdbt").exists()):
        store = {"driver": "ocdbt", "base": store}
    spec = {
        "driver": "zarr3" if layout.get("use_zarr3") else "zarr",
        "kvstore": store,
        # A lost chunk must not pass for zeros, unless the writer left zeros out on purpose.
        "fill_missing_data_reads": not layout.get("store_array_data_equal_to_fill_value"),
    }
    for leaf in layout["tree_metadata"].values():
        value = leaf["value_metadata"]
        if value["value_type"] != "string" and not value["skip_deserialize"]:
            name = ".".join(str(part["key"]) for part in leaf["key_metadata"])
            array = tensorstore.open(spec | {"path": name}, read=True, write=False).result()
            yield name, array.read().result()
    if (path / "checkpoint").is_file():  # where early versions of Orbax kept small arrays
        yield from _read_msgpack(path / "checkpoint")
