#!/usr/bin/env python3
"""Time streamed decoding through a running server, so as to compare it with `volano bench`.

    http_bench.py URL [--streams 1,64] [--depth 0] [--generate 512] [--schema] [--json]

Each stream continues random token ids at temperature 1, past any end token. The rate is that of
the time in which all streams run, as in `bench`: from the last first token to the first last one.
With --schema, one stream is also timed with and without a JSON Schema. It needs only the standard
library.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import sys
import time
from bisect import bisect_right
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

# Every vocabulary has at least this many tokens.
PROMPT_IDS = 256

# Its strings allow most of the vocabulary, its keys and numbers little, and it cannot end early.
RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 60},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["reader", "writer", "owner"]},
        "active": {"type": "boolean"},
    },
    "required": ["name", "age", "role", "active"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": RECORD, "minItems": 1000}

# When each piece of a stream came, and how many tokens there had been by then.
Arrivals = list[tuple[float, int]]


async def post(url: str, body: dict[str, Any]) -> AsyncIterator[bytes]:
    """The chunks of a streamed reply."""
    address, data = urlsplit(url), json.dumps(body).encode()
    reader, writer = await asyncio.open_connection(address.hostname, address.port or 80)
    head = [
        "POST /v1/completions HTTP/1.1",
        f"Host: {address.netloc}",
        f"Authorization: Bearer {os.environ.get('VOLANO_API_KEY', 'none')}",
        "Content-Type: application/json",
        f"Content-Length: {len(data)}",
        "Connection: close",
    ]
    writer.write("\r\n".join(head).encode() + b"\r\n\r\n" + data)
    if not (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200"):
        raise RuntimeError(f"the server refused: {(await reader.read()).decode()}")
    while size := int(await reader.readline(), 16):
        yield (await reader.readexactly(size + 2))[:-2]
    writer.close()


async def stream(url: str, depth: int, generate: int, extra: dict[str, Any]) -> Arrivals:
    body = {
        "prompt": random.choices(range(PROMPT_IDS), k=max(depth, 1)),
        "max_tokens": generate + 1,
        "ignore_eos": True,
        "seed": random.getrandbits(31),
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        # The model's own defaults would otherwise add cut-offs that `bench` does not have.
        "temperature": 1,
        "top_k": 0,
        "top_p": 1,
        "min_p": 0,
        "repetition_penalty": 1,
        **extra,
    }
    # Parsing waits until the end, so that the client keeps up.
    chunks = [(time.perf_counter(), chunk) async for chunk in post(url, body)]
    arrivals, rest = [], b""
    for when, chunk in chunks:
        *events, rest = (rest + chunk).split(b"\n\n")
        for event in events:
            if event.startswith(b"data: {"):
                data = json.loads(event.removeprefix(b"data: "))
                if "error" in data:
                    raise RuntimeError(f"a stream failed: {data['error']['message']}")
                arrivals.append((when, data["usage"]["completion_tokens"]))
    if arrivals[-1][1] != generate + 1:
        raise RuntimeError(f"a stream ended after {arrivals[-1][1]} of {generate + 1} tokens")
    return [(when, tokens) for when, tokens in arrivals if tokens]


def tokens_by(arrivals: Arrivals, when: float) -> int:
    return arrivals[bisect_right(arrivals, when, key=lambda piece: piece[0]) - 1][1]


async def rate(url: str, streams: int, depth: int, generate: int, extra: dict[str, Any]) -> float:
    """Tokens a second over all streams."""
    runs = await asyncio.gather(*(stream(url, depth, generate, extra) for _ in range(streams)))
    start, end = max(run[0][0] for run in runs), min(run[-1][0] for run in runs)
    if end <= start:
        raise RuntimeError("the streams did not all run at once; ask for fewer, or more tokens")
    return sum(tokens_by(run, end) - tokens_by(run, start) for run in runs) / (end - start)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("url", help="such as http://127.0.0.1:8000")
    parser.add_argument("--streams", default="1,64", help="how many at once, as a list")
    parser.add_argument("--depth", type=int, default=0, help="tokens in each prompt")
    parser.add_argument("--generate", type=int, default=512, help="tokens after the first")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs, after one to warm up")
    parser.add_argument("--schema", action="store_true", help="also time a JSON Schema")
    parser.add_argument("--json", action="store_true", help="print one object a line")
    args = parser.parse_args()

    cases: list[tuple[int, dict[str, Any]]] = [(int(n), {}) for n in args.streams.split(",")]
    if args.schema:
        constraint = {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}
        cases += [] if (1, {}) in cases else [(1, {})]
        cases.append((1, {"response_format": constraint}))
    for streams, extra in cases:
        case = (args.url, streams, args.depth, args.generate, extra)
        runs = [asyncio.run(rate(*case)) for _ in range(args.repeats + 1)][1:]
        median = statistics.median(runs)
        if args.json:
            shape = {"streams": streams, "depth": args.depth, "generate": args.generate}
            rates = {"schema": bool(extra), "decode_tok_s": median, "decode_runs": runs}
            print(json.dumps(shape | rates), flush=True)
        else:
            print(f"{streams:4} streams {median:10.1f} tok/s{'  with a schema' if extra else ''}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, RuntimeError) as error:
        sys.exit(f"error: {error}")
