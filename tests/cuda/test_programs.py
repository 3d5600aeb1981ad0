"""Integers, models, generation and compiled training give the CPU's results."""

import pytest

import minigrad as mg

from .programs import PROGRAMS
from .workloads import assert_matches_cpu


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_match_the_cpu(name, gpu):
    gpu.prepare({name: PROGRAMS[name]}, mg.float32)
    assert_matches_cpu(PROGRAMS[name], mg.float32, gpu.name)
