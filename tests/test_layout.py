import ast
import subprocess
import sys

import pytest
from support import ROOT

LAYERS = ["run", "explore", "experiments", "claims", "runner", "embeddings", "report", "measure"]
LAYERS += [
    "prompt_cache",
    "model",
    "families",
    "attention",
    "devices",
    "theory",
    "tokens",
    "configs",
    "hub",
    "units",
    "errors",
]


def test_imports_point_down():
    upward = []
    for path in set((ROOT / "tokattn").rglob("*.py")) - {ROOT / "tokattn/__init__.py"}:
        own = LAYERS.index(path.relative_to(ROOT / "tokattn").parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [
                    f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                    for alias in node.names
                ]
                upward += [
                    (path.name, n) for n in names if n[0] == "tokattn" and n[1:] and LAYERS.index(n[1]) < own
                ]
    assert not upward


def test_the_package_and_its_formulas_import_no_jax():
    code = "import sys, tokattn, tokattn.theory.costs; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
def test_the_driver_never_touches_the_device(tmp_path):
    code = """
import sys, tokattn
from jax._src import xla_bridge
settings = ["model=tiny", "context=8", "kernel=auto", "attention=block_sparse"]
results = tokattn.run_experiment("memory_table", settings)
sys.exit(results.failed or xla_bridge.backends_are_initialized())
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0
