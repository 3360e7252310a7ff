"""Every name, argument and flag of the releases is still there. Additions are allowed."""

import builtins
import importlib
import inspect
import json
import pkgutil

import pytest
import torch

import dpengine as dp
from tests.release import RELEASED, interface

LATEST = json.loads(interface.LATEST.read_text("utf-8"))
each_release = pytest.mark.parametrize("release", [RELEASED, LATEST], ids=["first", "latest"])


def having(key, release=RELEASED):
    return {path: entry[key] for path, entry in release["names"].items() if key in entry}


def restricted(present, released):
    """`present` without the keys that have been added since the release, at any depth."""
    if not (isinstance(present, dict) and isinstance(released, dict)):
        return present
    return {key: restricted(x, released[key]) for key, x in present.items() if key in released}


def breakages(present, released):
    """Why a call that was valid for the released arguments might now fail or differ."""
    names = [each["name"] for each in released]
    kept = [each for each in present if each["name"] in names]
    if [each["name"] for each in kept] != names:
        return ["an argument was removed or moved"]
    found = [
        f"{old['name']} has another kind or default"
        for new, old in zip(kept, released, strict=True)
        if restricted(new, old) != old
    ]
    positions = sum(each["kind"].startswith("POSITIONAL") for each in released)
    is_variadic = any(each["kind"] == "VAR_POSITIONAL" for each in released)
    for index, new in enumerate(present):
        if new not in kept:
            if new["kind"].startswith("POSITIONAL") and (index < positions or is_variadic):
                found.append(f"{new['name']} takes another argument's position")
            if "default" not in new and not new["kind"].startswith("VAR"):
                found.append(f"{new['name']} is new and required")
    return found


def test_every_public_name_is_recorded():
    """What is public is kept for good. interface.py says how to record a new name."""
    assert interface.names().keys() == LATEST["names"].keys()


@each_release
def test_names_are_exported(release):
    for path in release["names"]:
        owner, _, name = path.rpartition(".")
        pkgutil.resolve_name(path)
        if inspect.ismodule(pkgutil.resolve_name(owner)):
            assert name in importlib.import_module(owner).__all__


@each_release
def test_arguments_keep_their_order_kinds_and_defaults(release):
    found = {
        path: breakages(interface.arguments(interface.resolve(path)), released)
        for path, released in having("arguments", release).items()
    }
    assert {path: reasons for path, reasons in found.items() if reasons} == {}


@pytest.mark.parametrize(
    ("function", "is_compatible"),
    [
        (lambda a, b=1, new=2, *, c=3, newer=4: 0, True),
        (lambda a, b=1: 0, False),
        (lambda a, b=2, *, c=3: 0, False),
        (lambda a, b, *, c=3: 0, False),
        (lambda a, *, b=1, c=3: 0, False),
        (lambda a, new=2, b=1, *, c=3: 0, False),
        (lambda a, b=1, *, c=3, new: 0, False),
    ],
)
def test_the_comparison_allows_only_additions(function, is_compatible):
    released = interface.arguments(lambda a, b=1, *, c=3: 0)
    assert (not breakages(interface.arguments(function), released)) == is_compatible


def test_constants_and_the_bases_of_exceptions():
    for path, value in having("value").items():
        assert interface.plain(pkgutil.resolve_name(path)) == value
    for path, base in having("base").items():
        assert issubclass(pkgutil.resolve_name(path), getattr(builtins, base))


def test_attributes():
    class Hook:
        def on_fit_start(self, state):
            instances[dp.State] = state

    model, batches = torch.nn.Linear(1, 1), [(torch.rand(2, 1), torch.rand(2, 1))]
    engine = dp.Engine(model, ["cpu"], loss=torch.nn.MSELoss(), run_dir=False, hooks=[Hook()])
    voxel = dp.sparse.SparseTensor(torch.ones(1, 1), torch.zeros(1, 4, dtype=torch.int32))
    made = [engine, engine.check(batches), dp.DataParallel(model, ["cpu"]), voxel]
    made += [dp.Mean(torch.ones(()), 1), dp.Sum(torch.ones(())), dp.Precision()]
    instances = {type(each): each for each in made}
    engine.fit(batches)
    for path, names in having("attributes").items():
        cls = pkgutil.resolve_name(path)
        assert set(names) <= set(dir(instances.get(cls, cls))), path


@each_release
def test_commands_keep_their_flags_and_require_no_new_one(release):
    present, released = interface.commands(), release["commands"]
    assert restricted(present, released) == released
    for command, flags in released.items():
        assert {flag for flag, x in present[command].items() if x["required"]} <= flags.keys()


@each_release
def test_presets_keep_their_settings(release):
    assert restricted(interface.presets(), release["presets"]) == release["presets"]
