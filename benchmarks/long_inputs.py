"""Very long inputs. A process each, for its peak memory."""

from __future__ import annotations

import argparse
import functools
import resource
import signal
import subprocess
import sys
import time
from typing import Any

import numpy as np

import alignloss
from batches import Shape, make_batch
from results import Results
from timing import best_milliseconds

HOUR = Shape("ctc", 180_000, 1, 32, 50_000)


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def hour() -> dict[str, Any]:
    batch = make_batch(HOUR, "plain")

    def align() -> None:
        spans = alignloss.ctc_align(batch.logits, batch.targets).spans(0)
        assert [span.label for span in spans] == batch.targets[0].tolist()

    seconds = best_milliseconds({"": align}, 0, rounds=1)[""] / 1e3
    case = "`ctc_align` on an hour: T=180,000, C=32, L=50,000"
    return {"case": case, "seconds": seconds, "mib": peak_mib()}


def loss() -> dict[str, Any]:
    batch = make_batch(Shape("ctc", 40_000, 4, 32, 10_000), "plain")
    compute = functools.partial(alignloss.ctc_loss_and_grad, targets=batch.targets)
    seconds = best_milliseconds({"": lambda: compute(batch.logits)}, 0)[""] / 1e3
    mib, errors = peak_mib(), []
    for deviation in (1, 30):
        logits = batch.logits * np.float32(deviation)
        # The reference would need 25 GB. The float64 kernel is tested against it on shorter inputs.
        found, exact = compute(logits), compute(logits.astype(np.float64))
        np.testing.assert_allclose(found[0], exact[0], 1e-6)
        errors.append(float(np.abs(found[1] - exact[1]).max()))
    case = "Loss and gradient: T=40,000, N=4, C=32, L=10,000"
    return {"case": case, "seconds": seconds, "mib": mib, "gradient_error": max(errors)}


def stop() -> dict[str, Any]:
    batch, delays = make_batch(HOUR, "plain"), []
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for function in (alignloss.ctc_align, alignloss.ctc_loss_and_grad):
        signal.setitimer(signal.ITIMER_REAL, 0.21)
        sent = time.perf_counter() + 0.21
        try:
            function(batch.logits, batch.targets)
        except KeyboardInterrupt:
            delays.append(time.perf_counter() - sent)
    return {"case": "From Ctrl-C on that hour until the call returns", "seconds": max(delays)}


def main() -> None:
    cases = {case.__name__: case for case in (hour, loss, stop)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", choices=cases, help="by default, all")
    alignloss.set_num_threads(2)
    if name := parser.parse_args().case:
        empty = dict.fromkeys(("case", "seconds", "mib", "gradient_error"))
        return Results(f"long-{name}").add(**empty | cases[name]())
    for name in cases:
        subprocess.run([sys.executable, __file__, name], check=True)


if __name__ == "__main__":
    main()
