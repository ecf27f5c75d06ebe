"""Where torch keeps the code whose frames the observer tells apart."""

import torch

from pytest_ddp._common.unpatched import os

TORCH = os.path.join(os.path.dirname(torch.__file__), "")


def _in_torch(path: str) -> str:
    return os.path.join(TORCH, *path.split("/"))


#: Through which every module is called.
MODULE = _in_torch("nn/modules/module.py")
DDP = _in_torch("nn/parallel/distributed.py")
#: Where Python enters the autograd engine.
AUTOGRAD = _in_torch("autograd/graph.py")
FSDP = _in_torch("distributed/fsdp/")
WRAPPERS = (DDP, AUTOGRAD, FSDP)
DATA = _in_torch("utils/data/")
SERIALIZATION = _in_torch("serialization.py")
COMPILERS = (_in_torch("_dynamo/"), _in_torch("_inductor/"))
#: Our wrappers around a backward pass and the like, and the way to and through the mode of virtual
#: GPUs. A stack goes on through them.
PASSAGES = (
    *(os.path.join(os.path.dirname(__file__), name) for name in ("passes.py", "modes.py")),
    os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), "_virtual", ""),
    _in_torch("overrides.py"),
)
#: The public collectives, which hand their `Work` to Python.
COLLECTIVES = _in_torch("distributed/distributed_c10d.py")
#: Those, the decorator that logs their errors, the way to the functional collectives, and the
#: `all_gather_object` that the checks use in place of torch's.
C10D = (
    COLLECTIVES,
    _in_torch("distributed/c10d_logger.py"),
    _in_torch("distributed/_functional_collectives.py"),
    _in_torch("_ops.py"),
    os.path.join(os.path.dirname(__file__), "signed_objects.py"),
)
