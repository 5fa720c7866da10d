"""The package works where a user puts it: outside this checkout, with only what it declares."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.harness.environment import REPOSITORY

STOCK_SITE_SCRIPT = Path(__file__).with_name("stock_site_script.py")


def run(*command, cwd):
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("DJANGO_", "GIT_", "PYTHONPATH"))
    }
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A git repository of the working tree, uncommitted changes included."""
    checkout = tmp_path_factory.mktemp("checkout")
    ignore = shutil.ignore_patterns(".git", ".venv*", ".*_cache", "__pycache__", "var")
    shutil.copytree(REPOSITORY, checkout, ignore=ignore, dirs_exist_ok=True)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, "init", cwd=checkout)
    run(*git, "add", ".", cwd=checkout)
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message=Snapshot", cwd=checkout)
    return checkout


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=checkout)
    (wheel,) = folder.iterdir()
    return wheel


def test_wheel_holds_all_of_the_app_and_nothing_else(wheel, checkout):
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}

    assert shipped == set(run("git", "ls-files", "maintenance", cwd=checkout).splitlines())
    assert "maintenance/py.typed" in shipped


def link_dependencies(distribution, packages, extras=()):
    """Link what a distribution requires from this environment into another, with no download."""
    for requirement in map(Requirement, distribution.requires or []):
        marker = requirement.marker
        if marker and not any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            continue
        dependency = metadata.distribution(requirement.name)
        assert requirement.specifier.contains(dependency.version, prereleases=True)
        for name in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(dependency.locate_file(name))
        link_dependencies(dependency, packages, requirement.extras)


def install(source, folder):
    """Make a virtual environment with the package and its dependencies, and return its Python."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", packages, source, cwd=folder)
    (distribution,) = metadata.distributions(path=[str(packages)])
    link_dependencies(distribution, packages)
    return folder / "bin" / "python"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_stock_site_can_guard_a_task_and_show_its_streak(source, wheel, checkout, tmp_path):
    sources = {"wheel": wheel, "git": f"git+{checkout.as_uri()}"}
    python = install(sources[source], tmp_path / "venv")
    run(python, "-m", "django", "startproject", "stock", cwd=tmp_path)
    site = tmp_path / "stock"
    with (site / "stock" / "settings.py").open("a") as settings:
        settings.write('INSTALLED_APPS += ["maintenance"]\n')

    def manage(*arguments):
        return run(python, "manage.py", *arguments, cwd=site)

    assert "no issues" in manage("check")
    manage("migrate")
    manage("makemigrations", "--check", "--dry-run")
    report = json.loads(manage("shell", "--no-imports", "-c", STOCK_SITE_SCRIPT.read_text()))
    status = json.loads(manage("maintenance", "status", "--format", "json"))

    assert Path(report["package"]).is_relative_to(tmp_path)
    assert (report["first_result"], report["refusal"]) == ("backed up", "Deferred")
    assert set(report["page_statuses"]) == {200}
    assert report["admin_shows_backup"]
    (backup,) = (task for task in status["tasks"] if task["task"] == "backup")
    assert (backup["count"], backup["reason"]) == (1, "lease-held")
    assert "deploy" in backup["blocked_by"]
