"""The fields of a `SavedCheckpoint`, apart from its methods, so that the rules can import them."""

from dataclasses import dataclass
from typing import Literal, get_args

from pytest_ddp._common.arguments import require_choice, require_count, require_flags
from pytest_ddp.strategies.saved.training import WRAPPERS
from pytest_ddp.strategies.support.description import Description

Format = Literal["torch.save", "dcp"]
WRAPPER_FIELDS = ("wrappers", "block_wrappers", "load_wrappers", "load_block_wrappers")


@dataclass(frozen=True, repr=False, kw_only=True)
class SavedFields(Description):
    """How the model is saved and, in the fields that start with `load_`, how it is loaded."""

    #: "dcp" is torch.distributed.checkpoint.
    format: Format = "torch.save"
    #: The wrappers around the whole model, and those around its block.
    wrappers: tuple[str, ...] = ()
    block_wrappers: tuple[str, ...] = ()
    world_size: int = 2
    #: Whether to use torch's `get_state_dict` and `set_state_dict`, not the objects' own methods.
    helpers: bool = False
    #: Whether AdamW's moments and learning rate are saved too.
    optimizer: bool = False
    #: Whether FSDP2 shards the model, both at save and at load.
    sharded: bool = False
    load_wrappers: tuple[str, ...] = ()
    load_block_wrappers: tuple[str, ...] = ()
    load_world_size: int = 2
    #: Whether the load refuses missing and unexpected keys.
    strict: bool = True

    def __post_init__(self) -> None:
        require_choice("format", self.format, get_args(Format))
        require_flags(self, "helpers", "optimizer", "sharded", "strict")
        require_count("world_size", self.world_size)
        require_count("load_world_size", self.load_world_size)
        for name in WRAPPER_FIELDS:
            given = getattr(self, name)
            names = tuple(given) if isinstance(given, list | tuple) else (given,)
            for wrapper in names:
                require_choice(f"each of {name}", wrapper, WRAPPERS)
            if self.sharded and "ddp" in names:
                raise ValueError(f"sharded=True takes the place of 'ddp'; leave it out of {name}")
            if len(set(names)) < len(names):
                raise ValueError(f"{name}={given!r} repeats a wrapper; name each at most once")
            vars(self)[name] = names  # The dataclass is frozen.
