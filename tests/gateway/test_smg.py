"""Two servers behind SMG, as docs/operations.md sets them up."""

import re
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from string import ascii_letters
from urllib.request import urlopen

import openai
import pytest


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def get(url):
    with urlopen(url, timeout=60) as response:
        return response.read().decode()


def prompt_tokens(worker):
    return int(re.search(r"vllm:prompt_tokens_total\S* (\d+)", get(f"{worker}/metrics"))[1])


@pytest.fixture
def cluster(serve, tmp_path):
    """A client of the gateway, and each worker's process by its URL."""
    flags = ["--name", "local", "--threads", "1", "--cache-tokens", "4096"]
    with serve(*flags) as first, serve(*flags) as second, (tmp_path / "log").open("w") as log:
        workers, port = dict([first, second]), free_port()
        command = [Path(sys.executable).with_name("smg"), "launch", "--disable-tokenizer-autoload"]
        command += ["--host", "127.0.0.1", "--port", port, "--worker-urls", *workers]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        with subprocess.Popen(command, stdout=log, stderr=log, cwd=tmp_path) as gateway:
            try:
                url, healthy, deadline = f"http://127.0.0.1:{port}", 0, time.monotonic() + 300
                while healthy < len(workers):
                    is_starting = gateway.poll() is None and time.monotonic() < deadline
                    assert is_starting, (tmp_path / "log").read_text()
                    time.sleep(0.2)
                    with suppress(OSError):
                        healthy = get(f"{url}/workers").count('"is_healthy":true')
                with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
                    yield client, workers
            finally:
                gateway.kill()


def take_turn(client, messages):
    """Adds the reply and another question to `messages`, and returns the reply's usage."""
    chunks = client.chat.completions.create(
        model="local",
        messages=messages,
        max_tokens=4,
        stream=True,
        stream_options={"include_usage": True},
    )
    *deltas, last = chunks
    text = "".join(chunk.choices[0].delta.content or "" for chunk in deltas)
    assert text
    messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "Go on."}]
    return last.usage


def test_a_conversation_stays_with_its_prefix_and_outlives_a_worker(cluster):
    client, workers = cluster
    openings = ([{"role": "user", "content": f"{c} is a letter. " * 30}] for c in ascii_letters)

    def turn(messages):
        """The worker that answered, and how much of the prompt it had."""
        before = {url: prompt_tokens(url) for url in workers}
        usage = take_turn(client, messages)
        [worker] = [url for url in workers if prompt_tokens(url) > before[url]]
        return worker, usage.prompt_tokens_details.cached_tokens

    # A new conversation goes to either worker, by chance.
    started = []
    while len(started) < 4 or {home for home, _ in started} != set(workers):
        messages = next(openings)
        home, cached = turn(messages)
        assert cached == 0
        started.append((home, messages))
    for home, messages in started:
        for _ in range(3):
            worker, cached = turn(messages)
            assert worker == home and cached >= 128

    lost = workers[started[0][0]]
    lost.kill()
    lost.wait()
    for messages in [*(messages for _, messages in started), next(openings), next(openings)]:
        assert take_turn(client, messages).completion_tokens > 0
