"""Starts `volano serve` on a small real model, for the tests that drive it with real clients."""

import re
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The first run downloads the model.
PATIENCE_SECONDS = 600


def pytest_addoption(parser):
    built = Path(__file__).parents[1] / "target/debug/volano"
    parser.addoption("--volano", default=str(built), help="the binary to test")


@pytest.fixture(scope="session")
def serve(pytestconfig, tmp_path_factory):
    """Within `with serve(*flags) as (url, process)`, a server is ready."""

    @contextmanager
    def serving(*flags):
        log = tmp_path_factory.mktemp("volano") / "log"
        command = [pytestconfig.getoption("--volano"), "serve", MODEL, "--port", "0", *flags]
        with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr) as server:
            try:
                deadline = time.monotonic() + PATIENCE_SECONDS
                while not (ready := re.search(r"(?s)listening on (\S+).*ready", log.read_text())):
                    assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                    time.sleep(0.1)
                yield ready[1], server
                if server.returncode is None:
                    server.terminate()
                    assert server.wait(PATIENCE_SECONDS) == 0, log.read_text()
            finally:
                server.kill()

    return serving
