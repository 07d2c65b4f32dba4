#!/usr/bin/env python3
"""Time Volano and llama.cpp in turn on the CPU, and print a table of their speeds.

    compare_cpu.py --peer llama.cpp/build/bin MODEL.gguf...

Each cell is llama.cpp's tokens a second, Volano's, and their ratio. llama.cpp gets the better of
flash attention on and off, and its times leave out sampling, which Volano's include. Each engine
keeps its best round, since other work on the machine only ever slows a run.
"""

import argparse
import json
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Workload:
    """What is timed: the generated tokens if there are any, and otherwise the prompt."""

    title: str
    prompt: int = 0
    generate: int = 0
    depth: int = 0
    batch: int = 1


WORKLOADS = {
    "prefill": Workload("Prefill 512", prompt=512),
    "decode": Workload("Decode", generate=32),
    "deep": Workload("Decode at 4K", generate=16, depth=4096),
    "batch": Workload("8 sequences", prompt=64, generate=32, batch=8),
}


def results(program: Path, *arguments: object) -> list[dict[str, Any]]:
    """Runs a program, and returns the lines of JSON that it printed."""
    command = [str(part) for part in (program, *arguments)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        sys.exit(f"cannot run {program}: {error.strerror}")
    lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if done.returncode != 0 or not lines:
        sys.exit(f"{' '.join(command)} gave no result:\n{done.stderr[-2000:]}")
    return lines


@dataclass(frozen=True)
class Engines:
    """Each method gives the median tokens a second of one run's repeats."""

    volano: Path
    peer: Path
    threads: int
    repeats: int

    def time_volano(self, model: Path, work: Workload) -> float:
        [result] = results(
            self.volano,
            *("bench", model, "--json", "--device", "cpu", "--threads", self.threads),
            *("--prompt", work.prompt, "--generate", work.generate, "--depth", work.depth),
            *("--batch", work.batch, "--repeats", self.repeats),
        )
        return float(result["decode_tok_s" if work.generate else "prefill_tok_s"])

    def time_peer(self, model: Path, work: Workload, flash_attention: str) -> float:
        common = ("-m", model, "-t", self.threads, "-ngl", 0, "-fa", flash_attention)
        if work.batch == 1:
            [result] = results(
                self.peer / "llama-bench",
                *(*common, "-o", "jsonl", "-r", self.repeats),
                *("-p", work.prompt, "-n", work.generate, "-d", work.depth),
            )
            return float(statistics.median(result["samples_ts"]))
        runs = results(
            self.peer / "llama-batched-bench",
            *(*common, "--output-format", "jsonl", "-c", 4096),
            *("-npp", work.prompt, "-ntg", work.generate),
            *("-npl", ",".join([str(work.batch)] * self.repeats)),
        )
        return float(statistics.median(run["speed_tg"] for run in runs))

    def compare(self, model: Path, work: Workload, rounds: int) -> str:
        peer = ours = 0.0
        for _ in range(rounds):
            peer = max(peer, self.time_peer(model, work, "on"))
            ours = max(ours, self.time_volano(model, work))
            peer = max(peer, self.time_peer(model, work, "off"))
        return f"{peer:.1f}, {ours:.1f}, {ours / peer:.2f}x"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL.gguf")
    parser.add_argument(
        "--peer", type=Path, required=True, help="folder of llama-bench and llama-batched-bench"
    )
    parser.add_argument("--volano", type=Path, default=Path("target/release/volano"))
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--repeats", type=positive, default=3, help="timings in each run")
    parser.add_argument("--rounds", type=positive, default=1, help="runs of each engine")
    parser.add_argument(
        "--only", action="append", choices=WORKLOADS, help="a column to time; may be repeated"
    )
    options = parser.parse_args()
    engines = Engines(
        options.volano.absolute(), options.peer.absolute(), options.threads, options.repeats
    )
    workloads = [WORKLOADS[name] for name in options.only or WORKLOADS]

    print("| Model | " + " | ".join(work.title for work in workloads) + " |")
    print("|---" * (1 + len(workloads)) + "|", flush=True)
    for model in options.models:
        cells = [engines.compare(model, work, options.rounds) for work in workloads]
        print(f"| {model.stem} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
