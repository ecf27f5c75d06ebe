"""What the values that run on ranks have in common."""

import torch.distributed as dist


def require_group(caller: str) -> None:
    __tracebackhide__ = True
    if not dist.is_initialized():
        raise RuntimeError(
            f"{caller} needs a process group; call it in a test that takes the `ddp` fixture, "
            "or through `ddp_group.run`"
        )


def fail_together(problem: str | None) -> None:
    """Raise on every rank if any has a problem, so that none goes on alone."""
    __tracebackhide__ = True
    problems: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(problems, problem)
    for rank, found in enumerate(problems):
        if found:
            raise AssertionError(f"on rank {rank}, {found}")
