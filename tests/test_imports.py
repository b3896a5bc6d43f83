"""Imports point one way, as docs/architecture.md lays out."""

import ast

from tests.helpers import ROOT

PACKAGE = ROOT / "gaudi_models"
# A module imports from its own row and from those before it.
ROWS = (
    "errors extras limits rules files hub fingerprint records config fp8_config options request buckets",
    "gaudi devices",
    "backends",
    "cache layers",
    "models model_folder placement checkpoint gptq_format transformers_compat",
    "parallel weights quant adapters",
    "loading generation evaluation training segmentation",
    "emulator",
    "engines",
    "api",
    "suite",
    "triage",
    "plugin cli __init__ __main__",
)
ROW_OF = {name: row for row, names in enumerate(ROWS) for name in names.split()}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_module_imports_from_a_later_row():
    wrong = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in PACKAGE.rglob("*.py")
        for name in imported(path)
        if name.startswith("gaudi_models.")
        and ROW_OF.get(name.split(".")[1], 0) > ROW_OF[path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
    ]
    assert wrong == []


def test_only_the_gaudi_backend_imports_habanas_package():
    loaders = [path for path in PACKAGE.rglob("*.py") if 'import_module(f"habana_frameworks' in path.read_text()]
    direct = [path for path in PACKAGE.rglob("*.py") for name in imported(path) if name.startswith("habana_")]
    assert loaders + direct == [PACKAGE / "backends/hpu/bridge.py"]
