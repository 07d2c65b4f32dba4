#!/usr/bin/env python3
"""Time what a running server does to a request before the model sees it, at two sizes.

    request_bench.py URL [--pid PID] [--images SMALL LARGE]

The second size is ten times the first, so work that is linear takes about ten times as long. Each
time is the least of several. Grammars and images are timed with a reply of one token, so use a
tiny model. It needs only the standard library.
"""

import argparse
import base64
import json
import os
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

Json = dict[str, Any]
# A route and a body.
Case = tuple[str, Json]

REPEATS = 7
QUESTION = {"role": "user", "content": "Hello"}


def prose(characters: int) -> str:
    """Words that no cache has seen."""
    return "".join(random.choices("etaoinshrdlu   ", k=characters))


def tokenizing(text: str) -> Case:
    return "/tokenize", {"prompt": text}


def record(properties: int) -> Json:
    kinds = ["string", "integer", "boolean"]
    fields = {f"p{random.getrandbits(32)}": {"type": kinds[n % 3]} for n in range(properties)}
    return {"type": "object", "properties": fields, "additionalProperties": False}


def history(messages: int) -> Case:
    turns = [{"role": ["user", "assistant"][n % 2], "content": prose(100)} for n in range(messages)]
    return "/tokenize", {"messages": [*turns, QUESTION]}


def tools(count: int) -> Case:
    functions = [{"name": f"t{n}", "parameters": record(5)} for n in range(count)]
    listed = [{"type": "function", "function": function} for function in functions]
    return "/tokenize", {"messages": [QUESTION], "tools": listed}


def answering(fields: Json) -> Case:
    return "/v1/chat/completions", {"messages": [QUESTION], "max_tokens": 1} | fields


def grammar(schema: Json) -> Case:
    return answering({"structured_outputs": {"json": schema}})


def image(path: Path) -> Case:
    # Bytes after its end make it another file to the server, which so decodes it again.
    data = base64.b64encode(path.read_bytes() + random.randbytes(8)).decode()
    part = {"type": "image_url", "image_url": {"url": f"data:image/*;base64,{data}"}}
    return answering({"messages": [{"role": "user", "content": [part]}]})


# What is timed, its usual size, and the request of a size.
CASES: list[tuple[str, int, Callable[[int], Case]]] = [
    ("characters of prose", 100_000, lambda n: tokenizing(prose(n))),
    ("characters in one word", 100_000, lambda n: tokenizing(prose(n).replace(" ", "e"))),
    ("spaces", 100_000, lambda n: tokenizing(" " * n)),
    ("messages", 100, history),
    ("tools", 50, tools),
    ("objects in a grammar", 50, lambda n: grammar({"anyOf": [record(5) for _ in range(n)]})),
    ("properties of an object", 100, lambda n: grammar(record(n))),
]


def now(pid: int | None) -> float:
    # This is how Linux numbers the clock of a process's time on the processor.
    return time.clock_gettime(~pid << 3 | 2) if pid else time.perf_counter()


def milliseconds(args: argparse.Namespace, case: Case) -> float:
    headers = {"Authorization": f"Bearer {os.environ.get('VOLANO_API_KEY', 'none')}"}
    request = Request(args.url + case[0], json.dumps(case[1]).encode(), headers)
    start = now(args.pid)
    with urlopen(request) as response:
        response.read()
    return 1000 * (now(args.pid) - start)


def compare(
    args: argparse.Namespace, what: str, make: Callable[[Any], Case], sizes: list[Any]
) -> None:
    runs = [[milliseconds(args, make(size)) for size in sizes] for _ in range(REPEATS)]
    usual, large = map(min, zip(*runs))
    print(f"{what:32} {usual:8.1f} ms {large:8.1f} ms {large / usual:6.1f} times", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("url", help="such as http://127.0.0.1:8000")
    parser.add_argument("--pid", type=int, help="the server's, to count only its processor time")
    parser.add_argument("--images", nargs=2, type=Path, help="time these files instead")
    args = parser.parse_args()
    if args.images:
        compare(args, " and ".join(path.name for path in args.images), image, args.images)
        return
    for what, size, make in CASES:
        compare(args, f"{size:,} {what}", make, [size, 10 * size])


if __name__ == "__main__":
    main()
