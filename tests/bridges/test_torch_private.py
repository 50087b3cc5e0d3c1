"""PyTorch's private interfaces are named in one file, and the bridge outlives their removal."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import opgen
from opgen.bridges.pytorch import private

PACKAGE = Path(opgen.__file__).parent
# The benchmarks time PyTorch's own backward operators, some of which have such names.
EXEMPT = {Path(private.__file__), PACKAGE / "tools" / "bench" / "forms" / "torch_forms.py"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            yield node.attr


def private_names(tree, ours):
    """Paths into torch with a private part, and where torch is imported, others' attributes."""
    paths, attributes = [], []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            paths += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            paths += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            paths += re.findall(r"\btorch[.:][\w.:]+", node.value)
        elif isinstance(node, ast.Attribute):
            paths.append(ast.unparse(node).replace("sys.modules['torch']", "torch"))
            attributes.append(node.attr)
    parts = [re.split("[.:]", path) for path in paths]
    of_torch = [part for each in parts if each[0] == "torch" for part in each]
    foreign = [name for name in attributes if name not in ours and not name.startswith("_opgen")]
    return {name for name in of_torch + (foreign if of_torch else []) if is_private(name)}


def test_no_other_file_names_a_private_interface():
    trees = {path: ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}
    trees = {path: tree for path, tree in trees.items() if path not in EXEMPT}
    of_python = {"_replace", "_fields", "_asdict", "_make", "_getframe"}
    ours = of_python.union(*map(defined_in, trees.values()))
    found = {str(path): private_names(tree, ours) for path, tree in trees.items()}
    assert {path: names for path, names in found.items() if names} == {}
    sample = "import torch\nfrom torch._dynamo import exc\ntorch._C.f(x._cdata, 'torch._ops')"
    assert private_names(ast.parse(sample), ours) == {"_dynamo", "_C", "_cdata", "_ops"}


@pytest.mark.peers
def test_this_pytorch_has_every_private_name():
    import torch

    for name, entry in private._NAMES.items():
        if name != "current_stream" or torch.backends.cuda.is_built():
            private._look_up(entry.source) if isinstance(entry.source, str) else entry.source()


@pytest.mark.peers
def test_eager_calls_and_autograd_stay_right_with_no_private_name():
    script = Path(__file__).with_name("torch_without_private.py")
    environment = os.environ | {"PYTHONPATH": str(PACKAGE.parent)}
    subprocess.run([sys.executable, script], env=environment, check=True, timeout=300)
