"""One-line checks for your own training code. Each raises AssertionError, with a remedy."""

from typing import TYPE_CHECKING

from pytest_ddp._common.exports import lazily

if TYPE_CHECKING:
    from pytest_ddp.checks.gathering import assert_gatherable as assert_gatherable
    from pytest_ddp.checks.partitions import assert_partitions as assert_partitions
    from pytest_ddp.checks.rank_resolution import assert_resolves_rank as assert_resolves_rank
    from pytest_ddp.checks.resuming import assert_resumes as assert_resumes
    from pytest_ddp.checks.single_process import (
        assert_matches_single_process as assert_matches_single_process,
    )
    from pytest_ddp.checks.sync import assert_in_sync as assert_in_sync
    from pytest_ddp.checks.writers import assert_single_writer as assert_single_writer

_HOMES = {
    "assert_gatherable": "gathering",
    "assert_in_sync": "sync",
    "assert_matches_single_process": "single_process",
    "assert_partitions": "partitions",
    "assert_resolves_rank": "rank_resolution",
    "assert_resumes": "resuming",
    "assert_single_writer": "writers",
}
__all__ = list(_HOMES)
__getattr__ = lazily(__name__, _HOMES)
