"""Private parts of the loaders of torch, torchdata and accelerate."""

from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

#: With these attributes, a loader begins a new epoch and touches no iterator that it has.
_UNSTARTED = {
    "_iterator": None,
    "next_iter_state": None,
    "_initial_iter_for_state_dict": False,
    "persistent_workers": False,
}


def base_of(loader: Any) -> Any:
    """Return the DataLoader inside one of accelerate's, and anything else as it is."""
    return getattr(loader, "__dict__", {}).get("base_dataloader", loader)


def is_loader(obj: Any) -> bool:
    return issubclass(type(base_of(obj)), DataLoader)


def is_loaders_iterator(obj: Any) -> bool:
    return issubclass(type(obj), _BaseDataLoaderIter)


def yields_what_it_collates(loader: Any) -> bool:
    """Say whether a loader's batches are just what its `collate_fn` returns."""
    iterate = getattr(type(loader), "__iter__", None)
    return iterate is DataLoader.__iter__ or str(getattr(iterate, "__module__", "")).startswith(
        "torchdata.stateful_dataloader"
    )


def forget_position(loader: Any) -> None:
    """Make a DataLoader as it was before its first epoch. The caller puts its attributes back."""
    if issubclass(type(loader), DataLoader):
        vars(loader).update({k: value for k, value in _UNSTARTED.items() if k in vars(loader)})


def position(loader: Any) -> int | None:
    """Return how many batches a stateful loader has yielded, without its `state_dict()`.

    That method starts an epoch if none has begun, which draws a random number.
    """
    attributes = vars(base_of(loader))
    if "next_iter_state" not in attributes:
        return None
    if (loaded := attributes["next_iter_state"]) is not None:
        # With workers, the state is a snapshot and a count of the steps since.
        at_snapshot = loaded.get("_snapshot", {}).get("_snapshot_step", 0)
        return int(loaded.get("_num_yielded", at_snapshot + loaded.get("_steps_since_snapshot", 0)))
    return int(getattr(attributes.get("_iterator"), "_num_yielded", 0))
