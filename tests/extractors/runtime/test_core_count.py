import os

import pytest

from vidground.extractors.runtime import devices


@pytest.mark.parametrize(
    ("variables", "expected_count"),
    [
        ({}, 24),
        ({"SLURM_CPUS_PER_TASK": "8", "SLURM_CPUS_ON_NODE": "16"}, 8),
        ({"SLURM_CPUS_ON_NODE": "16"}, 16),
        ({"NSLOTS": "4"}, 4),
        *(({"SLURM_CPUS_PER_TASK": value}, 24) for value in ["64", "", "0", "-1", "8(x2)"]),
    ],
)
def test_core_count_is_limited_by_the_batch_allocation(monkeypatch, variables, expected_count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(24)), raising=False)
    monkeypatch.setattr(devices.Path, "read_text", lambda path: "max 100000")  # no cgroup quota
    monkeypatch.setattr(os, "environ", variables)
    assert devices.count_usable_cores() == expected_count
