"""How `alignloss run` passes on signals, and ends with its program."""

import os
import signal
import subprocess
import time

import psutil
import pytest

from running import COMMAND, environment
from systems import IS_WINDOWS

if IS_WINDOWS:
    pytest.skip("Windows has no such signals", allow_module_level=True)

# It lists the signals that reach it, up to SIGUSR2.
LISTENER = """
import os, signal, sys
arrivals, wake_up = os.pipe()
os.set_blocking(wake_up, False)
signal.set_wakeup_fd(wake_up)
for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
    signal.signal(signal.Signals[name], lambda *_: None)
print(os.getpid(), flush=True)
while (number := os.read(arrivals, 1)[0]) != signal.SIGUSR2:
    print(number, flush=True)
sys.exit(7)
"""


def stop_ignoring_signals():
    """The tests may have been started in the background, or under nohup."""
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)


@pytest.fixture
def start(tmp_path):
    def start(*command, before=()):
        jobs.append(
            subprocess.Popen(
                [*before, *COMMAND, *command],
                env=environment(TMPDIR=str(tmp_path)),
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
                preexec_fn=stop_ignoring_signals,
            )
        )
        return jobs[-1], int(jobs[-1].stdout.readline())

    jobs = []
    yield start
    for job in jobs:
        job.kill()
        job.communicate()


def to_each_process(pid, number):
    """As Slurm and systemd do."""
    children = [child.pid for child in psutil.Process(pid).children()]
    for process in [*reversed(children), pid]:
        os.kill(process, number)


@pytest.mark.parametrize("send", [os.kill, os.killpg, to_each_process])
def test_each_signal_reaches_the_program_once(start, send):
    job, _ = start("-c", LISTENER)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        send(job.pid, number)
        assert job.stdout.readline() == f"{number:d}\n"
    job.send_signal(signal.SIGUSR2)
    assert (job.stdout.read(), job.wait()) == ("", 7)


def test_a_groups_signal_reaches_a_program_that_has_left_the_group(start):
    job, _ = start("-c", f"import os; os.setpgid(0, 0)\n{LISTENER}")
    os.killpg(job.pid, signal.SIGUSR2)
    assert job.wait() == 7


def test_an_ignored_signal_stays_ignored(start):
    code = "import signal; print(int(signal.getsignal(signal.SIGHUP) == signal.SIG_IGN))"
    assert start("-c", code, before=["nohup"])[1] == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("to_us", [True, False])
def test_a_fatal_signal_ends_both_and_leaves_nothing(start, tmp_path, number, to_us):
    job, program = start("sh", "-c", "echo $$; exec sleep 1000")
    os.kill(job.pid if to_us else program, number)
    assert (job.stdout.read(), job.wait()) == ("", -number)  # The read waits for the program.
    deadline = time.monotonic() + 300
    while any(tmp_path.iterdir()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
