"""Files that hold a folder's worth of entries: `.npz` and `.keras`, which are ZIP, and HDF5."""

import io
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from xentjax._cli.weights import npy
from xentjax._cli.weights.entries import PICKLED, Entries, Skipped, Unreadable

HDF5_MAGIC = b"\x89HDF"


def read_zip(source: Path | IO[bytes]) -> Entries:
    with zipfile.ZipFile(source) as archive:
        if any(name.endswith(".pkl") for name in archive.namelist()):  # as torch.save writes
            raise Unreadable(PICKLED)
        for member in archive.infolist():
            name = member.filename
            with archive.open(member) as file:
                is_array = file.read(len(npy.MAGIC)) == npy.MAGIC
                file.seek(0)
                if is_array or name.endswith(".npy"):
                    yield from npy.read_member(name.removesuffix(".npy"), file)
                elif name.endswith(".h5"):  # in memory, since seeking in a ZIP reads it anew
                    yield from read_hdf5(io.BytesIO(file.read()))
                elif name.endswith(".npz"):
                    yield from read_zip(io.BytesIO(file.read()))
                elif not member.is_dir():
                    yield name, Skipped("not an array")


def read_hdf5(source: Path | IO[bytes]) -> Entries:
    import h5py

    links: dict[str, Any] = {}
    with h5py.File(source, "r") as file:
        file.visititems_links(links.__setitem__)
        for name, link in links.items():
            if isinstance(link, h5py.ExternalLink):
                yield name, _elsewhere(name)
            elif isinstance(link, h5py.HardLink) and isinstance(item := file[name], h5py.Dataset):
                yield from _read_dataset(name, item)


def _read_dataset(name: str, dataset: Any) -> Entries:
    import h5py

    if dataset.is_virtual or dataset.external:  # a lost source would be read as zeros
        yield name, _elsewhere(name)
    elif dataset.dtype.hasobject and not h5py.check_string_dtype(dataset.dtype):
        yield name, Unreadable(f"the dtype of {name}, of variable length, is not supported")
    elif dataset.shape is not None:
        yield from npy.fields(name, np.asarray(dataset[...]))


def _elsewhere(name: str) -> Unreadable:
    return Unreadable(f"{name} is stored in another file. Check that one")
