"""A batch of seeds passes and is not idle, a seed replays, and planted mistakes are caught.

The simulator takes over Tailrace's clock and threads, so it runs in a process of its own.
"""

import multiprocessing
import os
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.simulation.batch import run_seeds
from tests.simulation.plants import PLANTS, first_catch

# Chosen for rare paths, such as a record that lands late. A change to the code may redirect them.
RARE = (13_307, 20_238, 22_398, 32_247, 52_106, 58_415)
BATCH = [*range(200), *RARE]
FOLDER = Path(__file__).parent


@pytest.fixture(scope="module")
def apart():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with patch.dict(os.environ, POLARS_MAX_THREADS="1"):
            pool.submit(int).result()
        yield lambda *call: pool.submit(*call).result()


def test_a_batch_passes_and_reaches_the_hard_cases(apart):
    tally = apart(run_seeds, BATCH)
    assert tally.breaches == {}, "Replay one with: python -m tests.simulation --seed N"
    assert tally.times.keys() >= {
        "fault: JobManagerProcess crashes",
        "fault: SlotProcess freezes",
        "fault: a request has an unknown outcome",
        "fault: partition",
        "path: a checkpoint is aborted",
        "path: a former leader is fenced off",
        "path: a job was taken over by another JobManager",
        "path: a restore at another parallelism",
        "path: a restore with commits to finish",
        "user: Stop succeeds",
    }


def test_seeds_replay_in_any_process():
    script = "from tests.simulation.batch import run_seeds; run_seeds({}, print)"

    def trace(seeds, hash_seed):
        command = [sys.executable, "-c", script.format(seeds)]
        environment = os.environ | {"PYTHONHASHSEED": hash_seed, "POLARS_MAX_THREADS": "1"}
        text = subprocess.check_output(command, cwd=FOLDER.parents[1], env=environment, text=True)
        return re.split(r"(?m)^.*Scenario\(", text)[1:]

    forwards, backwards = trace(range(12), "1"), trace(range(11, -1, -1), "2")
    assert len(set(forwards)) == 12
    assert forwards == backwards[::-1]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.soak] * plant.rare) for name, plant in PLANTS.items()],
)
def test_a_planted_mistake_is_caught_by_its_invariant(apart, name):
    assert apart(first_catch, name, range(5000 if PLANTS[name].rare else 1000)) is not None


def test_every_invariant_has_a_plant_that_is_always_tried():
    checks = "".join((FOLDER / name).read_text() for name in ("invariants.py", "output.py"))
    checked = set(re.findall(r'"(\d+ [a-z ]+)"', checks))
    checked |= {"exactly once", "keyed state", "no leak", "progress", "no crash"}
    assert len(checked) == 16
    assert checked == {plant.invariant for plant in PLANTS.values() if not plant.rare}
