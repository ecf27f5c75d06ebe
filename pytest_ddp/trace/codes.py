"""The codes of the plugin's own findings. `docs/codes.md` has an example of each."""

#: From `check_sync`, `check_data` and `check_rng`, and from the functions that ask the same.
WATCHED = (
    "replicas-differ",
    "unwrapped-parameter",
    "same-samples",
    "same-order",
    "tensor-parallel-samples",
    "same-dropout",
    "same-noise",
    "same-augmentation",
    "repeated-randomness",
    "tensor-parallel-randomness",
)

#: From the other functions of `pytest_ddp.checks` that are called on the ranks, or with no ranks.
_ASSERTIONS = (
    "wrong-gradient",
    "single-process-fails",
    "unfair-comparison",
    "inexact-shards",
    "unread-samples",
    "uneven-shards",
    "state-not-restored",
    "random-state-not-restored",
    "several-writers",
    "no-writer",
    "unknown-writer",
    "not-gatherable",
    "wrong-rank",
)

#: From `explore`.
_ORDERS = ("file-race", "result-before-wait", "hash-seed", "import-time-value", "flaky")

#: From the checks that run a whole job several times.
NOT_REPEATABLE = "not-repeatable"
_JOBS = (
    "wrong-start",
    "wrong-learning-rate",
    "wrong-update",
    "wrong-buffer",
    "wrong-steps",
    "wrong-output",
    NOT_REPEATABLE,
    "resume-fails",
    "resume-differs",
    "progress-lost",
    "never-resumes",
    "sigterm-disagreement",
)

#: From the diagnosis, for faults after which the ranks can go on.
NOT_CONTIGUOUS, MODELS_DIFFER = _DIAGNOSIS = "not-contiguous", "models-differ"

#: From every run on virtual GPUs.
OTHER_RANKS_GPU = "other-ranks-gpu"

#: From `wandb_server.assert_single_run`.
_WANDB = ("several-wandb-runs", "wandb-overwritten")

#: From the audit alone.
JOB_FAILS, NO_TRAINING, ROWS_LOST = _AUDIT = "job-fails", "no-training", "wandb-rows-lost"

#: After these the ranks cannot go on, so no test can accept them.
FATAL = "unmatched-call", "deadlock", "calls-differ", "misused-work"
UNMATCHED_CALL, DEADLOCK, CALLS_DIFFER, MISUSED_WORK = FATAL

#: A rule of the user's has raised an error.
RULE_RAISED = "rule-raised"

#: A check that the test asked for has compared nothing, or less than it was asked to.
UNCHECKED = "unchecked"

ACCEPTABLE = (
    *WATCHED,
    *_ASSERTIONS,
    *_ORDERS,
    *_JOBS,
    *_DIAGNOSIS,
    OTHER_RANKS_GPU,
    *_WANDB,
    *_AUDIT,
    RULE_RAISED,
    UNCHECKED,
)
