"""The fields of a `CheckpointLayout`, apart from its methods, so that the rules can import them."""

from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from pytest_ddp._common.arguments import require_choice, require_count
from pytest_ddp.strategies.support.description import Description

Sharing = Literal["no", "in one checkpoint", "in two checkpoints", "outside"]
NoSync = Literal["never", "later", "first"]


@dataclass(frozen=True, repr=False, kw_only=True)
class LayoutFields(Description):
    """How the model's block is checkpointed, and how DDP trains the model."""

    #: Whether the block runs inside an activation checkpoint at all.
    checkpointed: bool = True
    #: The checkpoint's `use_reentrant`.
    reentrant: bool = False
    #: How many times the stem and the block run before one backward pass.
    crops: int = 1
    #: Whether each crop uses the block a second time, and where that is relative to the checkpoint.
    shared: Sharing = "no"
    #: Whether each checkpoint sits inside another.
    nested: bool = False
    frozen_block: bool = False
    frozen_stem: bool = False
    input_requires_grad: bool = False
    #: This and the next two are passed to DDP.
    find_unused_parameters: bool = False
    static_graph: bool = False
    gradient_as_bucket_view: bool = False
    #: Whether a step accumulates a backward pass under `no_sync` before the synchronized one:
    #: "first" from the first step on, and "later" from the second.
    no_sync: NoSync = "never"

    def __post_init__(self) -> None:
        require_count("crops", self.crops)
        for name, choices in FIELD_CHOICES.items():
            require_choice(name, getattr(self, name), choices)


#: The values that each field except `crops` may have, with the default first.
FIELD_CHOICES: dict[str, tuple[Any, ...]] = {
    **{f.name: (f.default, not f.default) for f in fields(LayoutFields) if f.type is bool},
    "shared": get_args(Sharing),
    "no_sync": get_args(NoSync),
}
