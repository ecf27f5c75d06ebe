"""What the old releases need to run among today's packages, and to stay off the network."""

from typing import Any

from pytest_ddp import OldRelease


def restore_abstract_collections(collections: Any) -> None:
    from collections import abc

    for name in ("Callable", "Iterable", "Mapping", "MutableMapping", "MutableSet", "Sequence"):
        setattr(collections, name, getattr(abc, name))


def restore_numpy_aliases(numpy: Any) -> None:
    numpy.Inf, numpy.float_, numpy.complex_ = numpy.inf, numpy.float64, numpy.complex128


def take_pathtools_from_watchdog(sys: Any) -> None:
    """pathtools cannot be built from Python 3.12 on. watchdog has taken its one function over."""
    from importlib import import_module

    sys.modules["pathtools"] = import_module("watchdog.utils")
    sys.modules["pathtools.patterns"] = import_module("watchdog.utils.patterns")


def skip_kubernetes_query(util: Any) -> None:
    util.image_id_from_k8s = lambda: None


def skip_version_check_of_0_8(run_manager: Any) -> None:
    run_manager.RunManager._check_update_available = lambda *_: None


def skip_version_check_of_0_15(update: Any) -> None:
    update.check_available = lambda *_: None


#: For pkg_resources and distutils.
SETUPTOOLS = "setuptools==79.0.1"
#: Sentry stays off: old releases run with WANDB_ERROR_REPORTING=false.
_WANDB = (
    *(SETUPTOOLS, "docker-pycreds==0.4.0", "gitdb==4.0.12", "GitPython==3.1.44"),
    *("sentry-sdk==1.45.1", "six==1.17.0", "smmap==5.0.2", "watchdog==6.0.0"),
)


def wandb_0_8(version: str) -> OldRelease:
    graphql = "gql==0.4.0", "graphql-core==2.3.2", "promise==2.3", "Rx==1.6.1"
    others = "nvidia-ml-py==12.560.30", "python-dateutil==2.9.0.post0", "shortuuid==1.0.13"
    shims = {
        "collections": restore_abstract_collections,
        "wandb.util": skip_kubernetes_query,
        "wandb.run_manager": skip_version_check_of_0_8,
    }
    return OldRelease(version, needs=[*_WANDB, *graphql, *others], shims=shims)


def wandb_0_15(version: str) -> OldRelease:
    others = "appdirs==1.4.4", "protobuf==4.25.9", "setproctitle>=1.3,<2"
    shims = {
        "sys": take_pathtools_from_watchdog,
        "numpy": restore_numpy_aliases,
        "wandb.util": skip_kubernetes_query,
        "wandb.sdk.internal.update": skip_version_check_of_0_15,
    }
    return OldRelease(version, needs=[*_WANDB, *others], shims=shims)


def lightning_1(version: str) -> OldRelease:
    needs = SETUPTOOLS, "absl-py==2.3.1", "pyDeprecate==0.3.1", "six==1.17.0"
    needs_too = "tensorboard==2.20.0", "torchmetrics==0.7.3"
    return OldRelease(version, needs=[*needs, *needs_too], shims={"numpy": restore_numpy_aliases})
