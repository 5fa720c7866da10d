"""Imports point inward only."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "maintenance"
INNERMOST_FIRST = ["rules", "models", "store"]
ADAPTERS = {"admin", "alerts", "commands", "management", "metrics", "sweeper", "status", "runtime"}


def imports(layer):
    for path in (PACKAGE / layer).rglob("*.py"):
        package = ["maintenance", *path.relative_to(PACKAGE).parts[:-1]]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                start = package[: len(package) + 1 - node.level] if node.level else []
                module = [*start, *(node.module.split(".") if node.module else ())]
                yield from ([*module, alias.name] for alias in node.names)


def test_the_rules_import_only_themselves_and_the_standard_library():
    names = list(imports("rules"))
    assert names
    for name in names:
        assert name[:2] == ["maintenance", "rules"] or name[0] in sys.stdlib_module_names


@pytest.mark.parametrize("layer", INNERMOST_FIRST[1:])
def test_no_layer_imports_an_outer_one(layer):
    outer = {*INNERMOST_FIRST[INNERMOST_FIRST.index(layer) + 1 :], *ADAPTERS}
    used = {name[1] for name in imports(layer) if name[0] == "maintenance"}
    assert "rules" in used
    assert not used & outer


def test_the_package_imports_without_settings():
    code = (
        "import maintenance, maintenance.signals, maintenance.testing; print(*maintenance.__all__)"
    )
    run = subprocess.run(
        [sys.executable, "-c", code],
        cwd=PACKAGE.parent,
        env={},
        capture_output=True,
        text=True,
        check=True,
    )
    assert set(run.stdout.split()) == {
        "LeasedTask", "current_hold", "hold", "Defer", "Deferred", "LeaseLost",
    }  # fmt: skip


def test_the_admin_and_the_commands_share_only_inner_modules():
    def used(layer):
        return {name[1] for name in imports(layer) if name[0] == "maintenance"}

    assert not used("admin") & {"commands", "templatetags"}
    assert not (used("commands") | used("templatetags")) & {"admin"}
