import dataclasses
import functools
import gzip
import hashlib
import http.server
import io
import os
import pickle
import struct
import tarfile
import threading

import numpy as np
import pytest
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from fedltf_core.data.public.catalogue import PUBLIC_DATA, parse_idx, unpickle_arrays
from fedltf_core.data.public.locate import checked_files
from fedltf_core.data.public.sample import SAMPLE_FOLDER, read_sample
from fedltf_core.data.sources import load_dataset
from fedltf_core.errors import DataError
from fedltf_core.settings.groups import DataSettings
from tests.support.runs import closed_port_url


def idx(array):
    return b"\0\0\x08" + struct.pack(f">B{array.ndim}I", array.ndim, *array.shape) + array.tobytes()


def small_files(name):
    """Files in a data set's real layout, with 20 images in each."""
    pixels = np.random.default_rng(0).integers(0, 256, (20, 3072), np.uint8)
    labels = [index % 10 for index in range(20)]
    if "mnist" in name:
        images = idx(pixels[:, :784].reshape(20, 28, 28))
        return {
            f: images if "images" in f else idx(np.uint8(labels))
            for f in PUBLIC_DATA[name].checksums
        }
    prefix, classes = ("fine_", 100) if name == "cifar100" else ("", 10)
    batch = pickle.dumps({"data": pixels, f"{prefix}labels": labels}, protocol=2)
    meta = pickle.dumps({f"{prefix}label_names": [f"c{n}" for n in range(classes)]}, protocol=2)
    return {file: meta if "meta" in file else batch for file in PUBLIC_DATA[name].checksums}


def write_downloads(data, files, folder):
    folder.mkdir(parents=True, exist_ok=True)
    if not data.archive:
        for name, content in files.items():
            (folder / f"{name}.gz").write_bytes(gzip.compress(content))
        return
    with tarfile.open(folder / data.archive, "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"{data.folder}/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


@pytest.fixture(params=PUBLIC_DATA)
def small(request, tmp_path, monkeypatch):
    """A public data set whose checksums are those of small files, at an address that is down."""
    files = small_files(request.param)
    data = dataclasses.replace(
        PUBLIC_DATA[request.param],
        checksums={name: hashlib.md5(content).hexdigest() for name, content in files.items()},
        url=closed_port_url(),
        system_folder=tmp_path / "system",
    )
    monkeypatch.setitem(PUBLIC_DATA, request.param, data)
    monkeypatch.setenv("FEDLTF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return request.param, data, files


@pytest.fixture
def mirror(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "mirror")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield tmp_path / "mirror", f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@given(arrays(np.uint8, array_shapes(max_dims=3, max_side=6)), st.integers(1, 200))
def test_idx_reads_back_whole_files_and_refuses_cut_ones(array, cut):
    assert np.array_equal(parse_idx(idx(array)), array)
    with pytest.raises(ValueError, match=r"IDX|do not fill"):
        parse_idx(idx(array)[:-cut])


@given(arrays(np.uint8, array_shapes()), st.lists(st.integers()))
def test_pickled_arrays_and_lists_are_read(array, labels):
    read = unpickle_arrays(pickle.dumps({"data": array, "labels": labels}, protocol=3))
    assert np.array_equal(read["data"], array)
    assert read["labels"] == labels


def test_a_pickle_cannot_call_anything_else():
    with pytest.raises(pickle.UnpicklingError, match="getcwd"):
        unpickle_arrays(pickle.dumps(os.getcwd))


def test_the_sample_is_balanced_small_and_credited():
    sample = read_sample()
    assert sample.train.images.shape == (6000, 1, 28, 28)
    assert np.bincount(sample.train.labels).tolist() == [600] * 10
    assert np.bincount(sample.test.labels).tolist() == [200] * 10
    assert not set(map(bytes, sample.train.images)) & set(map(bytes, sample.test.images))
    assert sum(file.stat().st_size for file in SAMPLE_FOLDER.iterdir()) < 5_000_000
    assert all("Zalando" in file.read_text()[:300] for file in SAMPLE_FOLDER.iterdir())


def test_a_truncated_sample_is_refused(tmp_path):
    (tmp_path / "0.json").write_bytes((SAMPLE_FOLDER / "0.json").read_bytes())
    with pytest.raises(DataError, match="Reinstall"):
        read_sample(tmp_path)


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_checksums_and_addresses_are_torchvisions(name):
    theirs, ours = getattr(torchvision.datasets, name.upper()), PUBLIC_DATA[name]
    meta = [theirs.meta["filename"], theirs.meta["md5"]]
    assert ours.checksums == dict([*theirs.train_list, *theirs.test_list, meta])
    assert ours.url + ours.archive == theirs.url


def test_files_are_found_packed_or_unpacked_and_in_torchvisions_folders(small, tmp_path):
    _, data, files = small
    write_downloads(data, files, tmp_path / "packed é")
    unpacked = tmp_path / "root" / data.folder
    unpacked.mkdir(parents=True)
    for name, content in files.items():
        (unpacked / name).write_bytes(content)

    one_file = tmp_path / "packed é" / data.downloads[0]
    for path in (tmp_path / "packed é", one_file, tmp_path / "root", unpacked, unpacked.parent):
        assert checked_files(data, path) == files


def test_a_system_package_serves_without_a_download(small):
    _, data, files = small
    write_downloads(data, files, data.system_folder)
    assert checked_files(data, None) == files


def test_each_data_set_trains(small, tmp_path, train):
    name, data, files = small
    write_downloads(data, files, tmp_path / "data")
    sizes = ("data.train_images=null", "data.test_images=null", "partition.sites=2")

    result = train(f"data={name}", f"data.path={tmp_path / 'data'}", "noise=asymmetric", *sizes)

    assert sum(site["images"] for site in result.summary["sites"]) == (
        100 if name == "cifar10" else 20
    )
    assert len(result.summary["classes"]) == (100 if name == "cifar100" else 10)
    first = load_dataset(DataSettings(type=name, path=tmp_path / "data")).train.images[0]
    assert (
        first.tobytes()
        == np.random.default_rng(0).integers(0, 256, 3072, np.uint8)[: first.size].tobytes()
    )


def test_a_download_is_cached(small, mirror):
    _, data, files = small
    write_downloads(data, files, mirror[0])
    assert checked_files(dataclasses.replace(data, url=mirror[1]), None) == files
    assert checked_files(data, None) == files


def test_a_cut_download_does_not_enter_the_cache(small, mirror, tmp_path):
    _, data, files = small
    write_downloads(data, files, mirror[0])
    first = mirror[0] / data.downloads[0]
    first.write_bytes(first.read_bytes()[:-100])

    with pytest.raises(DataError, match="could not be downloaded"):
        checked_files(dataclasses.replace(data, url=mirror[1]), None)
    assert not list((tmp_path / "cache" / data.title).iterdir())


def test_without_a_network_the_error_says_which_file_to_put_where(small, tmp_path):
    _, data, files = small
    with pytest.raises(DataError) as refusal:
        checked_files(data, None)

    folder = tmp_path / "cache" / data.title
    assert all(data.url + name in str(refusal.value) for name in data.downloads)
    assert str(folder) in str(refusal.value)
    write_downloads(data, files, folder)
    assert checked_files(data, None) == files


def test_a_truncated_or_altered_file_is_named(small, tmp_path):
    _, data, files = small
    first, file = next(iter(files)), tmp_path / data.downloads[0]
    write_downloads(data, {**files, first: files[first][:-1] + b"?"}, tmp_path)
    with pytest.raises(DataError, match=f"{file.name} fails the checksum"):
        checked_files(data, tmp_path)

    write_downloads(data, files, tmp_path)
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(DataError, match=f"{file.name} .*truncated"):
        checked_files(data, tmp_path)


def test_a_wrong_path_is_not_replaced_by_a_download(small, tmp_path):
    with pytest.raises(DataError, match="does not hold"):
        checked_files(small[1], tmp_path / "nowhere")
