"""Training steps with each option of the dispatch, in interleaved runs. Run it under torchrun, on several hosts.

`python -m benchmarks.slow_link` runs it between two network namespaces.
"""

import argparse
import random

import torch
import torch.distributed as dist

from benchmarks.timing import hardware, print_header, print_row, summary
from benchmarks.training import HIDDEN, TOP_K, build, start, step

CASES = {
    "1 chunk": (1, False),
    "2 chunks": (2, False),
    "4 chunks": (4, False),
    "FP8": (1, True),
    "FP8, 2 chunks": (2, True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1024, help="on each rank, up to 8,192")
    parser.add_argument("--rounds", type=int, default=7)
    args, device = parser.parse_args(), start()
    experts, optimizer = build(device, layers=1, balance=False)
    x, order = torch.randn(args.tokens, HIDDEN, device=device, requires_grad=True), random.Random(0)
    ids, outputs = torch.rand(args.tokens, experts.shape.experts, device=device).topk(TOP_K).indices, {}
    for name, (experts.chunks, experts.fp8) in CASES.items():
        with torch.no_grad():
            outputs[name] = experts(0, x, ids, torch.ones(ids.shape, device=device))
    runs: dict[str, list[float]] = {name: [] for name in CASES}
    for _ in range(args.rounds + 1):
        for name in order.sample(list(CASES), len(CASES)):
            experts.chunks, experts.fp8 = CASES[name]
            runs[name].append(step(experts, optimizer, x, 1)[0])

    if dist.get_rank() == 0:
        print(f"Measured on {hardware(device)}: {dist.get_world_size()} ranks, one layer, {args.tokens} tokens a rank.")
        print_header("case", "speed over 1 chunk", "middle half", "change of the output")
        for name, (_, *seconds) in runs.items():
            ratios = [plain / each for plain, each in zip(runs["1 chunk"][1:], seconds, strict=True)]
            change = (outputs[name] - outputs["1 chunk"]).norm() / outputs["1 chunk"].norm()
            print_row([name, *summary(ratios, ".3f"), f"{change:.0e}"])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
