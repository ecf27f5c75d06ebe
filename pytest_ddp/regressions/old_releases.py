"""These requirements and shims let old releases run among today's packages, and stay offline.

A shim is called with the module that it is registered for, once that is imported. It is sent as
source, so it imports what it uses.
"""

from typing import Any

from pytest_ddp import OldRelease


def restore_abstract_collections(collections: Any) -> None:
    """Put back the aliases of `collections.abc` that Python 3.10 removed from `collections`."""
    from collections import abc

    for name in ("Callable", "Iterable", "Mapping", "MutableMapping", "MutableSet", "Sequence"):
        setattr(collections, name, getattr(abc, name))


def restore_numpy_aliases(numpy: Any) -> None:
    """Put back the aliases that NumPy 2 removed."""
    numpy.Inf, numpy.float_, numpy.complex_ = numpy.inf, numpy.float64, numpy.complex128


def take_pathtools_from_watchdog(sys: Any) -> None:
    """Make `import pathtools` give watchdog's copy of the one function that wandb uses.

    pathtools itself cannot be built from Python 3.12 on.
    """
    from importlib import import_module

    sys.modules["pathtools"] = import_module("watchdog.utils")
    sys.modules["pathtools.patterns"] = import_module("watchdog.utils.patterns")


def skip_kubernetes_query(util: Any) -> None:
    """Keep `wandb.util.image_id_from_k8s` from contacting a Kubernetes API server."""
    util.image_id_from_k8s = lambda: None


def skip_version_check_of_0_8(run_manager: Any) -> None:
    """Keep wandb 0.8 from looking for a newer release."""
    run_manager.RunManager._check_update_available = lambda *_: None


def skip_version_check_of_0_15(update: Any) -> None:
    """Keep wandb 0.15 from looking for a newer release."""
    update.check_available = lambda *_: None


#: Old releases import pkg_resources and distutils, both of which this setuptools provides.
SETUPTOOLS = "setuptools==79.0.1"
#: Both old wandbs need these. Sentry stays off, as the sandbox sets WANDB_ERROR_REPORTING=false.
_WANDB = (
    *(SETUPTOOLS, "docker-pycreds==0.4.0", "gitdb==4.0.12", "GitPython==3.1.44"),
    *("sentry-sdk==1.45.1", "six==1.17.0", "smmap==5.0.2", "watchdog==6.0.0"),
)


def wandb_0_8(version: str) -> OldRelease:
    """Return a release of wandb 0.8, with its needs and shims."""
    graphql = "gql==0.4.0", "graphql-core==2.3.2", "promise==2.3", "Rx==1.6.1"
    others = "nvidia-ml-py==12.560.30", "python-dateutil==2.9.0.post0", "shortuuid==1.0.13"
    shims = {
        "collections": restore_abstract_collections,
        "wandb.util": skip_kubernetes_query,
        "wandb.run_manager": skip_version_check_of_0_8,
    }
    return OldRelease(version, needs=[*_WANDB, *graphql, *others], shims=shims)


def wandb_0_15(version: str) -> OldRelease:
    """Return a release of wandb 0.15, with its needs and shims."""
    others = "appdirs==1.4.4", "protobuf==4.25.9", "setproctitle>=1.3,<2"
    shims = {
        "sys": take_pathtools_from_watchdog,
        "numpy": restore_numpy_aliases,
        "wandb.util": skip_kubernetes_query,
        "wandb.sdk.internal.update": skip_version_check_of_0_15,
    }
    return OldRelease(version, needs=[*_WANDB, *others], shims=shims)


def lightning_1(version: str) -> OldRelease:
    """Return a release of pytorch-lightning 1.5 or 1.6, with its needs and shims."""
    needs = SETUPTOOLS, "absl-py==2.3.1", "pyDeprecate==0.3.1", "six==1.17.0"
    needs_too = "tensorboard==2.20.0", "torchmetrics==0.7.3"
    return OldRelease(version, needs=[*needs, *needs_too], shims={"numpy": restore_numpy_aliases})
