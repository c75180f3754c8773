"""Tiny sets in the published formats, and a loopback server that offers them."""

import gzip
import hashlib
import io
import pickle
import struct
import tarfile
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

CIFAR_FILES = {
    "cifar10": [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"],
    "cifar100": ["train", "test"],
}


def md5(content):
    return hashlib.md5(content).hexdigest()


def samples(shape, classes, counts=(10, 4)):
    """(images, labels) for training, then for testing."""
    rng = np.random.default_rng(0)
    return [
        (rng.integers(0, 256, (count, *shape), np.uint8), rng.integers(0, classes, count))
        for count in counts
    ]


def idx_bytes(array):
    header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def idx_files(splits):
    files = {}
    for prefix, (images, labels) in zip(("train", "t10k"), splits, strict=True):
        files[f"{prefix}-images-idx3-ubyte"] = idx_bytes(images[..., 0])
        files[f"{prefix}-labels-idx1-ubyte"] = idx_bytes(labels)
    return files


def gzipped(files):
    return {f"{name}.gz": gzip.compress(content, mtime=0) for name, content in files.items()}


def _cifar_batches(name, splits):
    names = CIFAR_FILES[name]
    train = zip(*(np.array_split(array, len(names) - 1) for array in splits[0]), strict=True)
    for file, (images, labels) in zip(names, [*train, splits[1]], strict=True):
        yield file, images.transpose(0, 3, 1, 2).reshape(len(images), -1), labels


def cifar_binary_files(name, splits):
    files = {}
    for file, rows, labels in _cifar_batches(name, splits):
        coarse = [labels // 5] if name == "cifar100" else []
        files[f"{file}.bin"] = np.column_stack([*coarse, labels, rows]).astype(np.uint8).tobytes()
    return files


def cifar_python_files(name, splits):
    key = "labels" if name == "cifar10" else "fine_labels"
    return {
        file: pickle.dumps({"data": rows, key: labels.tolist()})
        for file, rows, labels in _cifar_batches(name, splits)
    }


def tar_gz(folder, files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        # The official archives do not hold their batches in order either.
        for name, content in reversed(files.items()):
            member = tarfile.TarInfo(f"{folder}/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def assert_holds(published, splits):
    for (images, labels), expected in zip(published, splits, strict=True):
        np.testing.assert_array_equal(images, expected[0], strict=True)
        np.testing.assert_array_equal(labels, expected[1], strict=True)
        assert images.flags.c_contiguous and images.flags.writeable


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path.removeprefix("/sets/")
        server.requests.append(name)
        if name not in server.files:
            self.send_error(404)
            return
        content = server.files[name]
        with suppress(ConnectionError):
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if name in server.slow:
                head, content = content[: len(content) // 2], content[len(content) // 2 :]
                self.wfile.write(head)
                while not server.hurry.wait(0.02):
                    if server.trickle:
                        self.wfile.write(content[:1])
                        content = content[1:]
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(files, slow=(), trickle=False):
    """Files in `slow` stall, or trickle, half-way through, until `server.hurry` is set."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.files, server.slow, server.trickle = files, slow, trickle
        server.requests, server.hurry = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/sets"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.hurry.set()
            server.shutdown()
