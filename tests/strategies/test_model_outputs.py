"""`model_outputs` and `assert_gatherable`, against torch's own DataParallel."""

import inspect
import pickle

import pytest
import torch
from hypothesis import find, given, settings
from torch.nn.parallel import gather

from pytest_ddp import strategies
from pytest_ddp.checks import assert_gatherable
from pytest_ddp.strategies import ByReplica, Container, ReplicaOutputs, model_outputs

MANY_EXAMPLES = settings(max_examples=3000)
#: Older releases cut the longer sequences short.
UNEQUAL_LENGTHS = "ValueError" if "strict=True" in inspect.getsource(gather) else "silently wrong"


def is_faithful(merged, parts):
    """Tell whether `merged` holds what the replicas returned, without the prediction's code."""
    first = parts[0]
    if merged is None:
        return all(part is None for part in parts)
    if isinstance(first, torch.Tensor):
        return torch.equal(merged.cpu(), torch.cat([torch.atleast_1d(part) for part in parts]))
    if isinstance(first, dict):
        return all(isinstance(p, dict) and p.keys() == merged.keys() for p in parts) and all(
            is_faithful(merged[key], [part[key] for part in parts]) for key in merged
        )
    if not all(isinstance(part, list | tuple) for part in parts):
        return False
    if len({len(part) for part in parts}) > 1:
        return False
    # Only the items of a per-sample list are integer tensors.
    if first and getattr(first[0], "dtype", None) == torch.long:
        return [item.tolist() for item in merged] == [i.tolist() for part in parts for i in part]
    return all(is_faithful(item, row) for item, *row in zip(merged, *parts, strict=True))


def observe(outputs, gpus=False):
    try:
        merged = outputs.run(gpus=gpus)
    except Exception as error:
        return error
    return "correct" if is_faithful(merged, outputs.build()) else "silently wrong"


def assert_as_predicted(outputs, gpus=False):
    seen, expected = observe(outputs, gpus), outputs.expected
    assert expected.matches(seen) if isinstance(seen, Exception) else seen == expected.kind


@settings(max_examples=400)
@given(model_outputs())
def test_predictions_hold(outputs):
    assert_as_predicted(outputs)


@settings(max_examples=150)
@given(model_outputs(["tensor", "None", "per-sample list", "dict", "list", "Counter", "ByReplica"]))
def test_predictions_hold_where_few_leaves_raise(outputs):
    assert_as_predicted(outputs)


def test_predictions_hold_on_gpus():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    given(model_outputs())(lambda outputs: assert_as_predicted(outputs, gpus=True))()


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ({"a": ["tensor", None], "b": ("0-dim tensor",)}, "correct"),
        (Container("OrderedDict", {"a": Container("namedtuple", {"b": "tensor"})}), "correct"),
        ({"log": {"n": "int"}}, "TypeError: output['log']['n'] is an int, not a tensor"),
        ("numpy scalar", "TypeError: output is a numpy.float32"),
        (["torch.Size"], "TypeError: output[0] is a Size"),
        (Container("namedtuple", {"n": "bool"}), "TypeError: output.n is a bool"),
        (Container("dataclass", {"a": "tensor"}), "TypeError: output is an Output, a dataclass"),
        (Container("defaultdict", {"a": "int"}), "TypeError: output is a defaultdict"),
        (ByReplica(["tensor"], []), f"{UNEQUAL_LENGTHS}: output is of length 1 on replica 0 but"),
        (ByReplica({"a": None}, {}), "ValueError: output is keyed by ['a'] on replica 0"),
        (ByReplica({"a": None}, {"b": None}), "KeyError: output is keyed by ['a']"),
        (ByReplica("tensor", None), "AttributeError: output is a Tensor on replica 0 but None"),
        ("ragged tensor", "RuntimeError: output is of shape [2, 2] on replica 0 but of shape"),
        (["str", "float"], "TypeError: output[1] is a float"),
        ("str", "silently wrong: output is a str"),
        (ByReplica(None, "tensor"), "silently wrong: output is None on replica 0"),
        (Container("Counter", {"a": "tensor"}), "silently wrong: output is a Counter"),
        ("per-sample list", "silently wrong: output has an item per sample"),
    ],
)
def test_each_known_kind(template, expected):
    outputs = ReplicaOutputs(template)
    assert str(outputs.expected).startswith(expected)
    assert_as_predicted(outputs)


def test_find_rediscovers_the_report():
    def reported(outputs):
        return "'int' object is not iterable" in str(observe(outputs))

    assert find(model_outputs(), reported, settings=MANY_EXAMPLES) == ReplicaOutputs("int")
    plain = model_outputs(["tensor", "float", "int", "str", "dict", "list"])
    nested = find(
        plain, lambda o: isinstance(o.build()[0], dict) and reported(o), settings=MANY_EXAMPLES
    )
    assert nested == ReplicaOutputs({"loss": "int"})


def test_find_discovers_silent_corruption():
    found = find(model_outputs(), lambda o: observe(o) == "silently wrong", settings=MANY_EXAMPLES)
    assert found in (ReplicaOutputs("str"), ReplicaOutputs("per-sample list"))


@settings(max_examples=50)
@given(model_outputs())
def test_values_survive_repr_and_pickle(outputs):
    names = {name: getattr(strategies, name) for name in strategies.__all__}
    assert {eval(repr(outputs), names), pickle.loads(pickle.dumps(outputs))} == {outputs}


@given(model_outputs().filter(lambda o: o.batch_size > 1 and "per-sample" not in repr(o)))
def test_the_check_fails_exactly_when_torch_does(outputs):
    if observe(outputs) == "correct":
        assert_gatherable(*outputs.build())
    else:
        with pytest.raises(AssertionError, match="DataParallel's gather would"):
            assert_gatherable(*outputs.build())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ReplicaOutputs({"n": 3}), "leaf of a template must be one of 'tensor', .* got 3"),
        (lambda: ReplicaOutputs("int", devices=1), "devices must be .* at least 2"),
        (lambda: Container("set", {}), "got 'set'"),
        (lambda: Container("Counter", ["int"]), "must be a dict"),
        (lambda: model_outputs(["dict"]), "has no leaf"),
        (lambda: model_outputs(["tensors"]), "got 'tensors'"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
