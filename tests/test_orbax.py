"""Sharded state through Orbax, across device counts, processes and releases."""

import functools
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from tests.helpers import assert_same_bits
from tests.sharded_run import Run, save

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests/data/orbax"
run_on = functools.cache(Run)


@functools.cache
def unbroken():
    return jax.device_get(run_on(2).train(run_on(2).fresh(), range(4)))


def resumed_on_two_devices(folder):
    state, step = run_on(2).restore(folder)
    assert len(state["tables"].weights[0].sharding.device_set) == 2
    return run_on(2).train(state, range(step, 4))


def start(*arguments):
    command = [sys.executable, "-m", "tests.sharded_run", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stderr=subprocess.STDOUT, stdout=subprocess.PIPE)


@pytest.mark.full
def test_a_run_saved_on_four_devices_goes_on_on_two_after_a_kill_in_mid_save(tmp_path):
    save(tmp_path, 2, run_on(4).train(run_on(4).fresh(), range(2)))
    with start(tmp_path, "die") as process:
        output, _ = process.communicate()
    assert process.returncode == -signal.SIGKILL, output.decode()
    (unfinished,) = tmp_path.glob("3*")
    assert any(path.is_file() for path in unfinished.rglob("d/*"))
    assert_same_bits(resumed_on_two_devices(tmp_path), unbroken())


def test_a_stored_checkpoint_still_opens(tmp_path):
    """Saved after two steps on four devices. Never write it anew: migrate it."""
    assert_same_bits(resumed_on_two_devices(shutil.copytree(STORED, tmp_path / "run")), unbroken())


@pytest.mark.full
def test_two_processes_give_the_bits_of_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    processes = [start(tmp_path, port, number) for number in range(2)]
    try:
        for process in processes:
            output, _ = process.communicate(timeout=600)
            assert process.returncode == 0, output.decode()
    finally:
        for process in processes:
            process.kill()
    assert_same_bits(resumed_on_two_devices(tmp_path), unbroken())


@pytest.mark.full
def test_another_number_of_shards_is_refused(tmp_path):
    """In a process of its own: the reads that Orbax abandons would raise in a later test."""
    with start(shutil.copytree(STORED, tmp_path / "run"), "two-shards") as process:
        output, _ = process.communicate()
    assert process.returncode == 1
    assert re.search(r"^ValueError: .*shape", output.decode(), re.MULTILINE), output.decode()
