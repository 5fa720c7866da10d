"""Imports point inward only."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "maintenance"
#: Each may import those before it. The adapter's first three modules depend only on the rules.
INNERMOST_FIRST = [
    "rules", "values", "wording", "times", "signals", "outcomes", "exceptions", "conf", "models",
    "celery.internals", "celery.apps", "celery.endings", "store", "background", "runtime", "celery",
    "beat", "status", "forecast", "operations", "alerts", "sweeper", "links", "templatetags",
    "admin", "metrics", "commands", "management", "checks", "testing", "migrations", "apps",
]  # fmt: skip
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
    if path.parent != PACKAGE or path.name != "__init__.py"
}


def imports(module):
    package = ["maintenance", *module.split(".")[:-1]]
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else []
            source = [*start, *filter(None, [node.module])]
            yield from (".".join([*source, alias.name]) for alias in node.names)


def own_imports(module):
    names = (
        name.removeprefix("maintenance.") for name in imports(module) if within(name, "maintenance")
    )
    return {name if name in MODULES else name.rpartition(".")[0] or name for name in names}


def within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def layer(module):
    return next(rank for rank, name in enumerate(INNERMOST_FIRST) if within(module, name))


def importers(*packages):
    return {module for module in MODULES if any(within(x, *packages) for x in imports(module))}


def test_the_rules_import_only_themselves_and_the_standard_library():
    names = [name for module in MODULES if within(module, "rules") for name in imports(module)]
    assert names
    for name in names:
        assert within(name, "maintenance.rules", *sys.stdlib_module_names)


def test_no_layer_imports_an_outer_one():
    edges = [(module, used) for module in MODULES for used in own_imports(module)]
    assert edges
    assert [(module, used) for module, used in edges if layer(used) > layer(module)] == []


def test_no_modules_import_each_other_in_a_circle():
    TopologicalSorter({module: own_imports(module) for module in MODULES}).prepare()


def test_only_the_adapters_import_celery():
    assert {module.partition(".")[0] for module in importers("celery", "billiard")} == {
        "beat",
        "celery",
    }
    internal = ("celery._state", "celery.app.trace", "celery.worker", "billiard")
    assert importers(*internal) == {"celery.internals"}


def test_only_its_adapter_knows_django_celery_beat():
    knowing = {name for name, path in MODULES.items() if "django_celery_beat" in path.read_text()}
    assert {module.partition(".")[0] for module in knowing} == {"beat"}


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
        "LeasedTask", "current_hold", "hold", "Defer", "Deferred", "LeaseLost", "shared",
    }  # fmt: skip


def test_the_admin_and_the_commands_share_only_inner_modules():
    def used(package):
        modules = (module for module in MODULES if within(module, package))
        return {name.partition(".")[0] for module in modules for name in own_imports(module)}

    assert not used("admin") & {"commands", "templatetags"}
    assert "admin" not in used("commands")
