"""A training loop with a recorder that is timing it, beside the same loop without, by turns."""

import statistics
import tempfile
import time

import torch

from elastic.profiler import Recorder

STEPS = 4000
PASSES = 2


def loop(model, device, folder, steps, **options):
    """Gives a function that runs one turn, and says how long it took."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    batch = torch.randn(32, 256, device=device)
    # So many steps that it never finishes, after which it would cost nothing at all.
    recorder = options and Recorder(
        "m", optimizer, 32, profiles=folder, timed_steps=10**9, **options
    )

    def turn():
        began_s = time.perf_counter()
        for done in range(1, steps * PASSES + 1):
            model(batch + torch.randn_like(batch)).sub(1).square().mean().backward()
            if not done % PASSES:
                optimizer.step()
                optimizer.zero_grad()
            if recorder:
                recorder.step()
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began_s

    return turn, recorder


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_num_threads(1)
    print(f"| Recording, on {device} | Time over the bare loop's | Standard error | Batch, ms |")
    print("|---|---|---|---|")
    for title, noise in (("Step time", False), ("Step time and noise scale", True)):
        # Short turns cancel the most drift, but the noise scale is sampled one step in ten.
        steps = 10 if noise or device == "cuda" else 1
        turns = STEPS // steps
        model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8))).to(device)
        with tempfile.TemporaryDirectory() as folder:
            (bare, _), (recorded, recorder) = (
                loop(model, device, folder, steps, **o) for o in ({}, {"noise": noise})
            )
            pairs = [
                (recorded(), bare()) if n % 2 else (bare(), recorded())[::-1] for n in range(turns)
            ]
            recorder.close()
        ratios = [ours / theirs for ours, theirs in pairs]
        low, middle, high = statistics.quantiles(ratios, n=4)
        batch_ms = 1e3 * statistics.median(s for _, s in pairs) / steps / PASSES
        error = 0.929 * (high - low) / turns**0.5
        print(f"| {title} | {middle:.3f} | {error:.3f} | {batch_ms:.1f} |", flush=True)


if __name__ == "__main__":
    main()
