"""Starts `volano serve` on a small real model, and gives the tests a client of each SDK."""

import re
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import anthropic
import openai
import pytest
from common import API_KEY, CONTEXT, MODEL

# The first run downloads the model.
PATIENCE_SECONDS = 600


def pytest_addoption(parser: pytest.Parser) -> None:
    built = Path(__file__).parents[2] / "target/debug/volano"
    parser.addoption("--volano", default=str(built), help="the binary to test")


@pytest.fixture(scope="session")  # type: ignore[untyped-decorator, unused-ignore]
def url(pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    log = tmp_path_factory.mktemp("volano") / "log"
    flags = ["--port", "0", "--context", str(CONTEXT), "--api-key", API_KEY]
    command = [pytestconfig.getoption("--volano"), "serve", MODEL, *flags]
    with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr) as server:
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not (ready := re.search(r"(?s)listening on (\S+).*ready on", log.read_text())):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            yield ready[1]
            server.terminate()
            assert server.wait(PATIENCE_SECONDS) == 0, log.read_text()
        finally:
            server.kill()


@pytest.fixture(scope="session")  # type: ignore[untyped-decorator, unused-ignore]
def gpt(url: str) -> Iterator[openai.OpenAI]:
    """Both clients check each reply against their types, which they otherwise take on trust."""
    with openai.OpenAI(
        base_url=f"{url}/v1", api_key=API_KEY, max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


@pytest.fixture(scope="session")  # type: ignore[untyped-decorator, unused-ignore]
def claude(url: str) -> Iterator[anthropic.Anthropic]:
    with anthropic.Anthropic(
        base_url=url, api_key=API_KEY, max_retries=0, _strict_response_validation=True
    ) as client:
        yield client
