"""The package's imports run one way. Those inside functions and for annotations count too."""

import ast
import graphlib
from pathlib import Path

import opgen

ROOT = Path(opgen.__file__).parents[1]
# Each may import only from those before it.
LAYERS = ["ir", "language", "plan", "codegen", "runtime", "bridges", "transforms", "tools"]
EXCEPTIONS = {
    ("opgen.bridges.torch_library", "opgen.transforms.traced"),  # `to_torch` takes those too
    # Only torch.compile's tracer reaches these imports, and it cannot follow the registry.
    ("opgen.runtime.linking", "opgen.bridges.pytorch.dynamo"),
    ("opgen.runtime.each", "opgen.bridges.pytorch.dynamo"),
}


def imports():
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "opgen").rglob("*.py")
    }
    found = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                found[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                inside = (f"{node.module}.{alias.name}" for alias in node.names)
                found[name] |= {each if each in paths else node.module for each in inside}
    return {name: imported & paths.keys() for name, imported in found.items()}


def layer(module):
    folder = (*module.split("."), "")[1]
    return LAYERS.index(folder) if folder in LAYERS else None


def test_no_files_import_each_other_in_a_circle():
    graphlib.TopologicalSorter(imports()).prepare()


def test_no_layer_imports_a_later_one():
    upward = {
        (name, other)
        for name, imported in imports().items()
        for other in imported
        if None not in (layer(name), layer(other)) and layer(other) > layer(name)
    }
    assert upward == EXCEPTIONS


def test_no_two_classes_of_the_compiler_and_the_runtime_share_a_name():
    homes = {}
    for folder in LAYERS[:-1]:
        for path in (ROOT / "opgen" / folder).rglob("*.py"):
            for node in ast.parse(path.read_text("utf-8")).body:
                if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                    homes.setdefault(node.name, []).append(path.name)
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}
