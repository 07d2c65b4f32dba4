#!/usr/bin/env python3
"""Time transformers' vision tower on a GPU, so as to compare it with `volano bench --image`.

    tower_bench.py CONFIG [--image 1024x1024] [--repeats 20]

The tower has the config's shape and random weights, in bf16 with SDPA. Its pixels are already on the
device, and its output stays there. It prints the median time in milliseconds.
"""

import argparse
import statistics
import time

import torch
from transformers import AutoConfig, AutoModel

WARM_UPS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config", help="a config.json of a Qwen model with a vision tower")
    parser.add_argument("--image", default="1024x1024", metavar="WxH")
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()

    config = AutoConfig.from_pretrained(arguments.config).vision_config
    device = torch.device(arguments.device)
    with device:
        tower = AutoModel.from_config(  # type: ignore[no-untyped-call,unused-ignore]
            config, dtype=torch.bfloat16, attn_implementation="sdpa"
        )
    tower.eval()
    columns, rows = (int(side) // config.patch_size for side in arguments.image.split("x"))
    patch = config.in_channels * config.temporal_patch_size * config.patch_size**2
    pixels = torch.randn(rows * columns, patch, dtype=torch.bfloat16, device=device)
    grid = torch.tensor([[1, rows, columns]], device=device)

    times = []
    with torch.inference_mode():
        for _ in range(WARM_UPS + arguments.repeats):
            start = time.perf_counter()
            # Reading one element waits for the device.
            tower(pixels, grid_thw=grid).pooler_output[0, 0].item()
            times.append(time.perf_counter() - start)
    print(f"{1e3 * statistics.median(times[WARM_UPS:]):.2f}")


if __name__ == "__main__":
    main()
