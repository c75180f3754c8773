"""A real S3 server on loopback: SeaweedFS, which `make .venv/seaweedfs/bin/weed` installs."""

import itertools
import os
import random
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import pytest

from tests.support import ROOT, wait_until

WEED = shutil.which("weed") or shutil.which("weed", path=ROOT / ".venv/seaweedfs/bin")
SECRET = "s3cr3t-0f-the-test-server"
_PORTS = [first + offset for first in (0, 10_000) for offset in range(4)]


class Store:
    def __init__(self, folder):
        self._folder, self._port, self._numbers = folder, _free_ports(), itertools.count()
        (folder / "empty").touch()
        # Nothing may look for another endpoint, or for other credentials.
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._port}",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(folder / "empty"),
            "AWS_SHARED_CREDENTIALS_FILE": str(folder / "empty"),
            "FSSPEC_CONFIG_DIR": str(folder),
        }
        self.fs = pytest.importorskip("s3fs").S3FileSystem(
            key="testing",
            secret=SECRET,
            endpoint_url=self.env["AWS_ENDPOINT_URL"],
            config_kwargs={"retries": {"max_attempts": 2}},  # A new server may fail a request.
            use_listings_cache=False,
        )

    def start(self):
        port = self._port
        options = [
            *("-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            *("-master.peers=none", "-master.volumeSizeLimitMB=256", "-volume.max=100"),
            *("-s3", f"-s3.port={port}", "-s3.port.iceberg=0", f"-master.port={port + 1}"),
            *(f"-volume.port={port + 2}", f"-filer.port={port + 3}"),
        ]
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                [WEED, "server", *options], cwd=self._folder, stdout=log, stderr=log
            )
        wait_until(self._is_ready, 120, pause=0.2)

    def _is_ready(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        with suppress(Exception):
            self.fs.makedirs("lab", exist_ok=True)
            self.fs.pipe_file("lab/ready", b"yes")
            return True
        return False

    def stop(self):
        self._process.kill()
        self._process.wait(30)

    def new_url(self):
        return f"s3://lab/runs/{next(self._numbers)}"


def _free_ports():
    """The first of the server's eight. All lie below the range of outgoing connections."""
    while True:
        port = random.SystemRandom().randrange(20_000, 22_000)
        with suppress(OSError), ExitStack() as stack:
            for offset in _PORTS:
                stack.enter_context(socket.create_server(("127.0.0.1", port + offset)))
            return port


@contextmanager
def running_store(folder):
    if not WEED:
        pytest.skip("needs SeaweedFS: make .venv/seaweedfs/bin/weed")
    store = Store(folder)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in store.env.items():
            patch.setenv(name, value)
        store.start()
        try:
            yield store
        finally:
            store.stop()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with running_store(tmp_path_factory.mktemp("store")) as running:
        yield running
