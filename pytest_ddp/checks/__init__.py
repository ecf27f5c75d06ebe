"""One-line checks for your own training code. Each raises AssertionError, with a remedy.

The imports below give the module of each check, which is the place to start reading it. Those that
are marker arguments, such as `check_sync`, are recorded in `_probe` and judged in `_rules`.
"""

from typing import TYPE_CHECKING

from pytest_ddp._common.modules import lazily

if TYPE_CHECKING:
    from pytest_ddp._common.cautions import UncheckedWarning as UncheckedWarning
    from pytest_ddp.checks.auditing.main import audit as audit
    from pytest_ddp.checks.gatherable import assert_gatherable as assert_gatherable
    from pytest_ddp.checks.in_sync import assert_in_sync as assert_in_sync
    from pytest_ddp.checks.partitions import assert_partitions as assert_partitions
    from pytest_ddp.checks.preemption import (
        assert_survives_preemption as assert_survives_preemption,
    )
    from pytest_ddp.checks.rank_resolution import assert_resolves_rank as assert_resolves_rank
    from pytest_ddp.checks.resumes import assert_resumes as assert_resumes
    from pytest_ddp.checks.same_training import assert_same_training as assert_same_training
    from pytest_ddp.checks.single_process import (
        assert_matches_single_process as assert_matches_single_process,
    )
    from pytest_ddp.checks.single_writer import (
        assert_single_writer as assert_single_writer,
    )

__all__, __getattr__ = lazily(__name__)
