import hashlib
import os
import pickle
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest

from ddpm_np import UserError, load_data
from ddpm_np.io.datasets import load_held_out
from ddpm_np.io.download import PUBLISHED
from tests.io.formats import COLOUR, GREY, LABELS, archive, cifar_files, idx


def write(files):
    for name, content in files.items():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_bytes(content)


@pytest.mark.parametrize(
    "forms", [["-idx#-ubyte"], [".idx#-ubyte"], ["-idx#-ubyte.gz", "-idx#-ubyte"]]
)
def test_idx_in_each_form(forms):
    for form in forms:
        for stem, rows in (("train", slice(4)), ("t10k", slice(4, 6))):
            for kind, array in (("images", GREY[rows, ..., 0]), ("labels", LABELS[rows])):
                name = f"MNIST/raw/{stem}-{kind}{form.replace('#', str(array.ndim))}"
                write({name: idx(array, zipped=form.endswith("gz"))})
    one_file = f"data/MNIST/raw/train-images{forms[0].replace('#', '3')}"
    for data in (load_data("data"), load_data(one_file)):
        assert np.array_equal(data.images, GREY[:4]) and np.array_equal(data.labels, LABELS[:4])
    assert np.array_equal(load_data("data", split="test").images, GREY[4:])
    assert np.array_equal(load_held_out("data", (5, 4), 1).images, GREY[4:])
    assert load_held_out(one_file, (5, 4), 1) is None


@pytest.mark.parametrize("edition", ["binary", "python 2", "2", "4", "5", "4F", "5F"])
@pytest.mark.parametrize("packed", [False, True])
def test_cifar_in_each_form(edition, packed):
    files = cifar_files(edition)
    write({"cifar-10.tar.gz": archive(files)} | ({} if packed else files))
    data = load_data("data/cifar-10.tar.gz" if packed else "data")
    assert np.array_equal(data.images, COLOUR[:4]) and np.array_equal(data.labels, LABELS[:4])
    assert data.class_names[data.labels[0]] == "cat"
    assert np.array_equal(load_data("data", split="test").images, COLOUR[4:])
    assert np.array_equal(load_held_out("data", 32, 3).images, COLOUR[4:])


def test_a_pickles_code_does_not_run():
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    write({"data_batch_1": pickle.dumps({b"data": MakesAFolder()})})
    with pytest.raises(UserError, match="mkdir"):
        load_data("data")
    assert not Path("ran").exists()


@pytest.mark.parametrize("keys", ["x_{} y_{}", "X_{} Y_{}", "{}_images {}_labels", "{}_x {}_y"])
def test_splits_in_an_npz(keys):
    x, y = keys.split()
    rows = {"test": slice(4, 6), "valid": slice(3, 4), "train": slice(3)}
    arrays = {x.format(split): GREY[part] for split, part in rows.items()}
    np.savez("a.npz", **arrays, **{y.format(split): LABELS[part] for split, part in rows.items()})
    found = load_data("a.npz", split="test"), load_held_out("a.npz", (5, 4), 1), load_data("a.npz")
    for data, part in zip(found, rows.values(), strict=True):
        assert np.array_equal(data.images, GREY[part]) and np.array_equal(data.labels, LABELS[part])


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Serves a tiny CIFAR-10 on the loopback address. `server.fault` breaks it."""
    content = archive(cifar_files("binary"))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers["Range"][len("bytes=") : -1]) if httpd.ranges else 0
            body = content[::-1] if httpd.fault == "wrong" else content[start:]
            httpd.starts.append(start)
            self.send_response(404 if httpd.fault == "missing" else 206 if httpd.ranges else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:1000] if httpd.fault == "cut" else body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.starts, httpd.fault, httpd.ranges = [], None, True
        md5 = {"cifar-10-binary.tar.gz": hashlib.md5(content).hexdigest()}
        local = PUBLISHED["cifar10"] | {"url": f"http://127.0.0.1:{httpd.server_port}/", "md5": md5}
        monkeypatch.setitem(PUBLISHED, "cifar10", local)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=httpd.serve_forever, args=[0.01]).start()
        yield httpd
        httpd.shutdown()


def test_a_named_dataset_is_downloaded_once(server):
    for _ in range(2):
        assert np.array_equal(load_data("cifar10").images, COLOUR[:4])
    assert np.array_equal(load_held_out("cifar10", 32, 3).images, COLOUR[4:])
    assert server.starts == [0]


@pytest.mark.parametrize("ranges", [True, False])
def test_a_download_that_broke_resumes(server, ranges):
    server.fault, server.ranges = "cut", ranges
    with pytest.raises(UserError, match="connection broke"):
        load_data("cifar10")
    server.fault = None
    assert np.array_equal(load_data("cifar10").images, COLOUR[:4])
    assert server.starts == [0, 999 * ranges] and not list(Path("cache").rglob("*.partial"))


@pytest.mark.parametrize("fault", ["missing", "wrong"])
def test_a_broken_download_leaves_nothing_and_says_where_to_put_the_file(server, fault):
    server.fault = fault
    with pytest.raises(UserError, match="save it as") as refused:
        load_data("cifar10")
    assert not [path for path in Path("cache").rglob("*") if path.is_file()]
    Path(str(refused.value).partition("save it as ")[2]).write_bytes(archive(cifar_files("4")))
    assert np.array_equal(load_data("cifar10").images, COLOUR[:4]) and server.starts == [0]
