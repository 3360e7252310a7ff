"""docs/warnings.md quotes every warning in the source, with its class, and quotes nothing else."""

import ast
import re
from functools import cache
from itertools import product
from pathlib import Path

ROOT = Path(__file__).parents[1]
ANY = "\0"  # stands for a part of a message that varies

# Text that reaches a warning through a variable or a call: (file, expression), and the functions or
# variables that write it, as "file:name". An empty list means that a message is only passed on.
WRITTEN_BY = {
    ("log.py", "message"): [],
    ("training/runner.py", "message"): [],
    ("hooks/faults.py", "fault"): ["hooks/faults.py:fault"],
    ("hooks/checkpoint.py", "error.strerror or error"): ["atomic.py:replacing"],
    ("training/loop.py", "advice"): ["training/optim/schedule_length.py:advice_on"],
    ("training/guards/inexact.py", "message"): ["training/guards/inexact.py:inexactness"],
    ("training/inference.py", "divergence.describe(names)"): [
        "parallel/replica/divergence.py:describe"
    ],
    ("training/data/cursor.py", "reason"): ["training/data/loaders.py:obstacle_to_resuming"],
    ("parallel/functional/split_call.py", "divergence.describe(names)"): [
        "parallel/replica/divergence.py:describe"
    ],
    ("parallel/functional/apply.py", "message"): [
        "parallel/functional/apply.py:_run",
        "parallel/functional/apply.py:_problems_of",
    ],
    ("parallel/functional/apply.py", "policy.race"): ["parallel/threads/serial.py:end_pass"],
    ("parallel/batch/layout.py", "message"): ["parallel/batch/layout.py:message"],
    ("parallel/batchnorm/sync_policy.py", "ambiguous_calls(layer.name)"): [
        "parallel/batchnorm/pooling.py:ambiguous_calls"
    ],
    ("lidar/dataset.py", "doubt"): ["lidar/remission.py:doubt"],
    ("kitti/as_scans.py", "doubt"): ["lidar/remission.py:doubt"],
    ("lidar/remission.py", "_advice(remission)"): ["lidar/remission.py:_advice"],
}


@cache
def sources():
    package = ROOT / "dpengine"
    paths = sorted(package.rglob("*.py"))
    return {path.relative_to(package).as_posix(): path.read_text("utf-8") for path in paths}


@cache
def tree(file):
    return ast.parse(sources()[file])


def constant(name, file):
    """The texts of a module-level constant, from this file or else from any other."""
    files = [x for x in [file, *sources()] if f"\n{name} = " in sources()[x]]
    for node in tree(files[0]).body if files else ():
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return texts(node.value, files[0])
    return [ANY]


def sentences(node, file):
    """The texts of the expressions under `node` that hold a string of several words."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # a docstring
        return []
    if isinstance(node, ast.Constant | ast.JoinedStr | ast.BinOp):
        return [text for text in texts(node, file) if text.count(" ") >= 3]
    return [text for child in ast.iter_child_nodes(node) for text in sentences(child, file)]


def written_by(place):
    file, name = place.split(":")
    [writer] = [
        node
        for node in ast.walk(tree(file))
        if (isinstance(node, ast.FunctionDef) and node.name == name)
        or (isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name)
    ]
    return sentences(writer, file)


def texts(node, file):
    """Each text that an expression can have."""
    match node:
        case ast.Constant(str(text)):
            return [text]
        case ast.JoinedStr(parts):
            return list(map("".join, product(*(texts(part, file) for part in parts))))
        case ast.BinOp(left, ast.Add(), right):
            return list(map("".join, product(texts(left, file), texts(right, file))))
        case ast.FormattedValue(value):
            return texts(value, file)
        case ast.Name(name) | ast.Attribute(attr=name) if name.isupper():
            return constant(name, file)
    if (places := WRITTEN_BY.get((file, ast.unparse(node)))) is not None:
        return [text for place in places for text in written_by(place)]
    return [ANY]


def class_of(call, file):
    function = ast.unparse(call.func)
    if function.endswith(".warning"):  # a logger's
        return "none"
    if given := call.args[1:2] or [x.value for x in call.keywords if x.arg == "category"]:
        return ast.unparse(given[0])
    if function == "warnings.warn":
        return "UserWarning"
    if function == "warn" and re.search(r"from dpengine.log import .*\bwarn\b", sources()[file]):
        return "RuntimeWarning"
    return "InexactWarning"  # the runner's `warn`, which it also hands to its helpers


@cache
def issued():
    """(place, class, text) for each warning in the source."""
    calls = [
        (file, node)
        for file, source in sources().items()
        if re.search(r"warn(ing)?\(", source)
        for node in ast.walk(tree(file))
        if isinstance(node, ast.Call) and re.search(r"\b_?warn(ing)?$", ast.unparse(node.func))
    ]
    return [
        (f"{file}:{call.lineno}", class_of(call, file), " ".join(text.replace("%d", ANY).split()))
        for file, call in calls
        for text in texts(call.args[0], file)
    ]


@cache
def quoted():
    """(class, text) for each quotation on the page."""
    found = []
    for entry in (ROOT / "docs/warnings.md").read_text("utf-8").split("\n### ")[1:]:
        kind = re.search(r"^- Class: `?(?:dp\.)?(\w+)", entry, re.M)
        quotations = re.findall(r"(?:^> .*\n)+", entry, re.M)
        is_whole = kind and quotations and "\n- Cause: " in entry and "\n- Fix: " in entry
        assert is_whole, f"This entry needs a quotation, a class, a cause and a fix: {entry}"
        found += [(kind[1], " ".join(re.sub(r"(?m)^> ", "", x).split())) for x in quotations]
    return found


def pairs():
    """Each warning with each of its quotations."""
    for place, kind, text in issued():
        assert len(text.replace(ANY, "").split()) >= 3, f"Say in WRITTEN_BY what {place} says."
        pattern = re.compile(".*".join(map(re.escape, text.split(ANY))))
        for entry in quoted():
            if entry[0] == kind and pattern.fullmatch(entry[1]):
                yield (place, kind, text), entry


def test_every_warning_has_an_entry():
    assert set(issued()) - {warning for warning, _ in pairs()} == set()


def test_every_quotation_matches_a_warning():
    assert set(quoted()) - {entry for _, entry in pairs()} == set()
