"""The package installs whole, and runs outside the checkout."""

import ast
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from manopt._kernels import _library

ROOT = Path(__file__).parents[1]
PROGRAM = """
import manifolds, manopt, torch
from manopt.manifolds import Sphere
assert manifolds.OWNER == "user" and "site" in manopt.__file__.split("/")
x, _ = manopt.Adam(Sphere(2)).many_steps(0.1, 300, lambda x: [0, -1], [1, 0])
assert x[1] > 0.999
manopt.show_config()
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    for name in ("manopt", "manifolds"):
        skip = shutil.ignore_patterns("__pycache__", "*.so")
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=skip)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


def install_and_run(requirement, folder, **env):
    """Gives the name of the kernels that are then in use."""
    install = ("-m", "pip", "install", "--no-deps", "-t", folder / "site", requirement)
    run(sys.executable, *install, env={**os.environ, **env})
    (folder / "manifolds.py").write_text('OWNER = "user"')
    shown = run(
        sys.executable,
        "-c",
        PROGRAM,
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(folder / "site")},
    )
    return re.search(r"kernels +(\w+)", shown)[1]


@pytest.mark.slow
def test_the_wheel_holds_every_module(source, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    expected = {path.relative_to(ROOT).as_posix() for path in (ROOT / "manopt").rglob("*.py")}
    expected |= {
        f"manopt/{p.relative_to(ROOT).as_posix()}" for p in (ROOT / "manifolds").rglob("*.py")
    }
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info" not in name}
    assert {name for name in held if name.endswith((".py", ".typed"))} == expected | {
        "manopt/py.typed"
    }
    assert "-abi3-" in wheel.name
    assert install_and_run(wheel, tmp_path) == _library.choose("")[0].name


@pytest.mark.slow
@pytest.mark.parametrize("links", [True, False])
def test_a_git_url_installs_with_and_without_a_compiler(source, tmp_path, links):
    if not links:  # What git checks out where there are no symbolic links.
        (source / "manopt" / "manifolds").unlink()
        (source / "manopt" / "manifolds").write_text("../manifolds")
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run(*git, *command)
    env = {} if links else dict.fromkeys(("CC", "CXX"), str(tmp_path / "absent"))
    kernels = install_and_run(f"git+{source.as_uri()}", tmp_path, **env)
    assert kernels == (_library.choose("")[0].name if links else "none")


def test_the_geometry_imports_nothing_from_the_rest():
    paths = list((ROOT / "manifolds").rglob("*.py"))
    assert paths
    for path in paths:
        depth = len(path.relative_to(ROOT / "manifolds").parts)
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert node.level <= depth, path
                assert not (node.module or "").startswith("manopt"), path


@pytest.mark.slow
def test_importing_loads_no_heavy_module():
    heavy = {"torch._dynamo", "scipy", "geoopt", "matplotlib"}
    run(sys.executable, "-c", f"import sys, manopt; assert not {heavy} & set(sys.modules)")
