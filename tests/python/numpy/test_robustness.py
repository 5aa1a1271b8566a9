"""Threads, forks, signals, memory and sizes: what a long training run does to a library."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import alignloss
from conformance import random_case
from systems import ctrl_c_until_handled, needs_linux, needs_posix

CASES = [random_case("ctc", 6, 150, 300, 30, ragged=True), random_case("rnnt", 2, 40, 200, 15)]


def run_program(source):
    """In a process of its own, which is killed if it hangs."""
    prelude = "import os, signal, sys, threading, numpy as np, alignloss\n"
    result = subprocess.run(
        [sys.executable, "-c", prelude + source], capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def as_bytes(case):
    return [array.tobytes() for array in case.run(alignloss)]


def test_many_python_threads_get_the_same_bits():
    expected = [as_bytes(case) for case in CASES]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(as_bytes, CASES * 60)) == expected * 60


def test_the_gil_is_released():
    scores = np.zeros((100_000, 1, 3), np.float32)
    out = np.full_like(scores, np.nan)
    seen_half_written = False
    for _ in range(200):  # Python can see the gradient part written only if it runs meanwhile.
        out[:] = np.nan
        call = threading.Thread(
            target=alignloss.ctc_loss_and_grad, args=(scores, [[1]]), kwargs={"out": out}
        )
        call.start()
        while call.is_alive() and not seen_half_written:
            seen_half_written = 0 < np.isnan(out[::1000, 0, 0]).sum() < 100
            time.sleep(0)
        call.join()
        if seen_half_written:
            break
    assert seen_half_written


@needs_posix("fork")
def test_a_fork_while_the_pool_is_busy():
    program = """
import psutil
alignloss.set_num_threads(3)
scores, targets = np.random.default_rng(0).normal(size=(200, 8, 300)), np.ones((8, 20), int)
expected = alignloss.ctc_loss(scores, targets)
def keep_busy():
    while not done.is_set():
        alignloss.ctc_loss(scores, targets)
done = threading.Event()
threading.Thread(target=keep_busy).start()
statuses = []
for _ in range(20):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        is_same = (alignloss.ctc_loss(scores, targets) == expected).all()
        os._exit(0 if is_same and psutil.Process().num_threads() == 3 else 1)
    statuses.append(os.waitpid(child, 0)[1])
done.set()
print(set(statuses))
"""
    assert run_program(program) == "{0}\n"


def test_100_000_calls_repeat_and_leak_nothing():
    def resident_bytes():
        return psutil.Process().memory_info().rss

    cases = [random_case("ctc", 2, 8, 4, 3), random_case("rnnt", 2, 3, 4, 2)]
    expected = [as_bytes(case) for case in cases]
    before = resident_bytes()
    for _ in range(50_000):
        assert [as_bytes(case) for case in cases] == expected
    assert resident_bytes() - before < 2**20  # The smallest allocation per call would exceed it.


def test_subnormal_numbers_still_exist_after_a_call():
    as_bytes(CASES[0])
    assert (np.float32([1e-38]) / 100)[0] > 0


def test_a_signal_handler_has_subnormal_numbers():
    scores, targets = np.zeros((300_000, 1, 3), np.float32), np.tile([1, 2], (1, 40_000))
    pressing = ctrl_c_until_handled(3, note=lambda: sys.float_info.min / 4 > 0)
    with pytest.raises(KeyboardInterrupt), pressing as notes:
        alignloss.ctc_loss(scores, targets)
    assert notes == [True] * 3


@pytest.mark.parametrize("function", ["ctc_loss_and_grad", "ctc_align"])
@pytest.mark.parametrize("frames", [3_000, 300_000])
def test_python_exits_while_a_daemon_thread_is_in_a_call(function, frames):
    program = f"""
import time
def work():
    while True:
        alignloss.{function}(np.zeros(({frames}, 2, 3), np.float32), [[1, 2] * {frames // 8}] * 2)
class SlowToEnd:  # Keeps the ending interpreter alive past a check for signals.
    def __del__(self, sleep=time.sleep):
        sleep(0.3)
keeper = SlowToEnd()
threading.Thread(target=work, daemon=True).start()
time.sleep(0.3)
print("done")
"""
    assert run_program(program) == "done\n"


def test_a_thread_with_a_small_stack():
    program = """
rng = np.random.default_rng(0)
def losses():
    for dtype in (np.float16, np.float32, np.float64):
        for classes in (5, 64, 300):
            scores = rng.normal(size=(2, 300, 4, classes)).astype(dtype)
            targets = [[1, 2, 1]] * 2
            yield alignloss.ctc_loss_and_grad(scores[:, :, 0], targets, layout="NTC")[0]
            yield alignloss.ctc_align(scores[:, :, 0], targets, layout="NTC").log_prob
            yield alignloss.rnnt_loss_and_grad(scores, targets)[0]
            yield alignloss.tdt_loss_and_grad(scores, targets, durations=[0, 1])[0]
            yield alignloss.lattice_loss(scores[..., :2], [(1, 0), (0, 1)])[0]
results = []
threading.stack_size(1024 * (32 if sys.version_info < (3, 14) else 52))  # The least allowed.
thread = threading.Thread(target=lambda: results.extend(losses()))
thread.start()
thread.join()
print(np.isfinite(results).sum())
"""
    assert run_program(program) == "90\n"


@pytest.mark.parametrize("function", ["ctc_loss", "ctc_loss_and_grad", "ctc_align"])
@pytest.mark.parametrize("frames", [[300_000], [10, 300_000]])
def test_ctrl_c_stops_a_long_call(function, frames, set_threads):
    set_threads(2)  # With two samples the caller is soon idle, and only a helper thread works.
    frames = np.array(frames)
    scores = np.zeros((frames.max(), len(frames), 3), np.float32)
    targets = np.tile([1, 2], (len(frames), 40_000))
    with pytest.raises(KeyboardInterrupt), ctrl_c_until_handled(3):
        getattr(alignloss, function)(scores, targets, frames, frames // 4)
    assert alignloss.ctc_loss(scores[:1, :1], [[1]]) == pytest.approx(np.log(3))


@needs_linux("a cap on the address space")
def test_running_out_of_memory_is_an_error_and_the_process_lives():
    program = """
import resource
pages = int(open("/proc/self/statm").read().split()[0])
cap = pages * resource.getpagesize() + 2**27
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
alignloss.set_num_threads(256)  # Their stacks do not fit either.
labels = np.tile([1, 2], (1, 500_000))
wide = np.broadcast_to(np.zeros(3, np.float32), (4_000_000, 1, 3))
for function in (alignloss.ctc_loss, alignloss.ctc_loss_and_grad, alignloss.ctc_align):
    try:
        function(wide, labels)
    except MemoryError as error:
        print(error)
many = np.broadcast_to(np.zeros(1000, np.float32), (100, 500, 1000))
print(np.unique(alignloss.ctc_loss(many, np.zeros((500, 0), int)).round()))
"""
    *errors, afterwards = run_program(program).splitlines()
    assert len(errors) == 3
    assert all("alignloss needs" in error and "workspace" in error for error in errors)
    assert afterwards == "[691.]"


@pytest.mark.parametrize(
    ("shape", "message"),
    [((2**31, 1, 2), "number of frames is 2147483648"), ((2**30, 2**10, 2**10), "too large")],
)
def test_sizes_past_the_limits_are_refused(shape, message):
    scores = np.broadcast_to(np.zeros(shape[2], np.float16), shape)
    for function in (alignloss.ctc_loss, alignloss.ctc_loss_and_grad, alignloss.ctc_align):
        with pytest.raises(ValueError, match=message):
            function(scores, np.zeros((shape[1], 0), int))


@pytest.mark.skipif(
    "ALIGNLOSS_TEST_HUGE" not in os.environ, reason="needs 5 GiB; set ALIGNLOSS_TEST_HUGE"
)
@pytest.mark.parametrize("kind", ["ctc", "rnnt"])
def test_more_than_2_to_the_31_scores(kind):
    case = random_case(kind, 3, 100 if kind == "ctc" else 10, 5000, 9).astype(np.float16)
    copies = 2**31 // case.scores.size + 2

    def repeat(array):
        return np.tile(array, (copies, *[1] * (array.ndim - 1)))

    fields = ("scores", "targets", "input_lengths", "target_lengths")
    huge = case.replace(**{field: repeat(getattr(case, field)) for field in fields})
    assert huge.scores[:-3].size > 2**31
    loss, gradient = huge.run(alignloss, out=huge.scores)
    case.check(loss[-3:], gradient[-3:])
    np.testing.assert_array_equal(loss, repeat(loss[-3:]))
    assert all((block == gradient[-3:]).all() for block in np.split(gradient, copies)[::50])
