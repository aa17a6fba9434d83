"""Structural rules that import-linter cannot express."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import neuralkg_sf
from neuralkg_sf.models.registry import MODELS

PACKAGE_DIRECTORY = Path(neuralkg_sf.__file__).parent


def find_model_branches(source, model_names):
    """Return the lines of `source` that select behavior by one of `model_names`."""
    lines = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Compare(left=left, comparators=comparators):
                operands = [left, *comparators]
            case ast.MatchValue(value=operand) | ast.MatchClass(cls=operand):
                operands = [operand]
            case ast.Call(func=ast.Name(id="isinstance" | "issubclass"), args=operands):
                pass
            case ast.Call(func=ast.Attribute(attr="startswith" | "endswith"), args=operands):
                pass
            case ast.Dict(keys=operands) | ast.Set(elts=operands):
                pass
            case ast.Assign(value=ast.Tuple(elts=operands) | ast.List(elts=operands)):
                pass
            case _:
                continue
        for operand in filter(None, operands):
            for part in ast.walk(operand):
                match part:
                    case ast.Constant(value=name) | ast.Name(id=name) | ast.Attribute(attr=name):
                        if name in model_names:
                            lines.add(part.lineno)
    return sorted(lines)


@pytest.mark.parametrize(
    "source",
    [
        "config.model_name == 'RGCN'",
        "name in ('GAT', 'RGCN')",
        "isinstance(model, models.RGCN | int)",
        "type(model) is RGCN",
        "{'RGCN': 1}[name]",
        "ENTITY_MODELS = ('RGCN', 'GAT')",
        "match name:\n    case 'RGCN': pass",
    ],
)
def test_find_model_branches_detects_branch(source):
    assert find_model_branches(source, {"RGCN"})
    assert not find_model_branches(source, {"NBFNet"})


def test_only_own_module_and_bridge_branch_on_model():
    violations = []
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")):
        parts = path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
        if parts[1] == "bridge" or parts[-1] == "paper_results":  # A table of published figures.
            continue
        other_models = {
            identifier
            for name, model_class in MODELS.items()
            if model_class.__module__ != ".".join(parts)
            for identifier in (name, model_class.__name__)
        }
        lines = find_model_branches(path.read_text("utf-8"), other_models)
        violations += [f"{path}:{line}" for line in lines]
    assert violations == []


def test_reference_ops_and_models_do_not_import_kernel_compilers():
    # torch may import Triton itself, so the script checks which module requests each import.
    script = """
import builtins, importlib, pkgutil, sys
violations, original_import = [], builtins.__import__

def record_import(name, globals=None, *arguments, **keywords):
    importer = (globals or {}).get("__name__", "")
    if name.split(".")[0] in ("numba", "llvmlite", "triton") and importer.startswith("neuralkg_sf"):
        violations.append((importer, name))
    return original_import(name, globals, *arguments, **keywords)

builtins.__import__ = record_import
for package in ("neuralkg_sf.ops", "neuralkg_sf.models"):
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        if not module.ispkg:
            importlib.import_module(f"{package}.{module.name}")
assert "neuralkg_sf.ops.block_sum" in sys.modules
assert not violations, violations
"""
    subprocess.run([sys.executable, "-c", script], check=True)
