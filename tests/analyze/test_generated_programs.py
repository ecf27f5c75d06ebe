"""Generated programs on real ranks: each sound one passes, and each planted fault is diagnosed.

`--programs=5000` runs that many in place of a few dozen.
"""

import programs
import pytest

from pytest_ddp import RankError

pytestmark = [pytest.mark.ddp(backend="gloo", timeout=40), pytest.mark.slow]


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        first = int("fault" in metafunc.function.__name__)
        metafunc.parametrize("seed", range(first, metafunc.config.getoption("programs"), 2))


def test_a_sound_program_passes(ddp_group, seed):
    program = programs.generate(seed)
    assert not program.fault
    ddp_group.using(world_size=program.size).run(programs.run, program)


def test_a_planted_fault_is_diagnosed(ddp_group, seed):
    program = programs.generate(seed)
    with pytest.raises(RankError, match="check_collectives=False") as caught:
        ddp_group.using(world_size=program.size).run(programs.run, program)
    assert "timed out" not in str(caught.value)
    if program.fault in ("dtype", "op", "root"):
        assert program.fault in str(caught.value).partition("\n")[0]
