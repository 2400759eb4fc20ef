"""opreg and the example plugin, installed outside the checkout."""

import json
import os
import re
import shutil
import subprocess

import pytest

from support import DATA, ROOT, python


def install(source, tmp_path):
    """Returns the environment in which a new process finds it first."""
    copy = shutil.copytree(source, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    run = python(
        "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site", copy
    )
    assert run.returncode == 0, run.stderr
    return {
        "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")]),
        "PYTHONSAFEPATH": 1,
    }


def test_the_wheel_holds_every_source_and_config(tmp_path):
    environment = install(ROOT, tmp_path)
    for folder, package in [("opreg", "opreg"), ("configs", "opreg_configs"), ("backends", ""), ("reference", "")]:
        files = [path for path in (ROOT / folder).rglob("*.*") if path.suffix != ".pyc"]
        assert not [
            path for path in files if not (tmp_path / "site" / package / path.relative_to(ROOT / folder)).exists()
        ]
    facts = json.loads(python("-m", "opreg", "info", "--config", "debug", "--json", **environment).stdout)
    assert facts["config"]["verify"]["from"].startswith(str(tmp_path / "site"))


@pytest.mark.parametrize("form", ["wheel", "git URL"])
def test_the_readmes_example_runs_on_a_package_that_is_installed_elsewhere(form, tmp_path, monkeypatch):
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    offline = "--no-index", "--no-deps", "--no-build-isolation"
    if form == "wheel":
        assert python("-m", "pip", "wheel", *offline, "--wheel-dir", tmp_path, source).returncode == 0
        (package,) = tmp_path.glob("*.whl")
    else:
        for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All"]):
            subprocess.run(["git", *words], cwd=source, check=True, capture_output=True)
        package = f"git+{source.as_uri()}"
    run = python("-m", "pip", "install", *offline, "--target", site := tmp_path / "site", package)
    assert run.returncode == 0, run.stderr
    shutil.rmtree(source)
    monkeypatch.chdir(tmp_path)
    example = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))
    run = python("-c", f"{example}\nimport opreg_cpp; print(opreg.__file__, opreg_cpp.__file__)", PYTHONPATH=site)
    assert (run.stdout.count(str(site)), "served by cpp" in run.stdout) == (2, True), run.stderr


@pytest.fixture(scope="module")
def with_plugin(tmp_path_factory):
    return install(ROOT / "examples" / "plugin", tmp_path_factory.mktemp("plugin"))


def command(environment, *arguments):
    run = python("-m", "opreg", *arguments, "--device", "cpu", "--json", **environment)
    assert run.returncode == 0, run.stdout + run.stderr
    return json.loads(run.stdout)


def test_a_plugins_backend_and_operator_show_in_info_parity_and_tune(with_plugin, tmp_path):
    operators = command(with_plugin, "info")["operators"]
    assert operators["layer_norm"]["aten"]["gap"] is operators["attention"]["aten"]["gap"] is None
    cells = command(with_plugin, "parity", "--backend", "aten")
    assert {cell["op"] for cell in cells if cell["status"] == "passed"} == {"attention", "layer_norm"}
    tuned = command(
        with_plugin,
        "tune",
        "--op",
        "layer_norm,attention",
        "--tokens",
        8,
        "--context",
        8,
        "--output",
        tmp_path / "p.toml",
    )
    assert {each["op"] for each in tuned["measurements"] if each["backend"] == "aten" and each["microseconds"]} == {
        "attention",
        "layer_norm",
    }


def test_a_kernel_author_gets_the_matrix_with_one_helper_and_compile_for_nothing(with_plugin, tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import torch\nfrom opreg import registry\nfrom opreg.testing import parity_test\n"
        "test_parity = parity_test('aten', ops=['layer_norm'], devices=['cpu'])\n"
        "def test_compiles():\n"
        "    op, x = registry.get('layer_norm'), torch.randn(3, 8)\n"
        "    compiled = torch.compile(lambda: op(x, x[0]), fullgraph=True, backend='aot_eager')\n"
        "    assert torch.equal(compiled(), op(x, x[0]))\n"
    )
    assert (
        "10 passed"
        in python("-m", "pytest", "-q", "--rootdir", tmp_path, tmp_path / "test_mine.py", **with_plugin).stdout
    )


@pytest.fixture(scope="module")
def with_released_plugin(tmp_path_factory):
    return install(DATA / "release-0.1.0" / "plugin", tmp_path_factory.mktemp("released"))


def test_the_released_plugin_keeps_its_rms_norm_beside_the_built_in_one(with_released_plugin):
    environment = with_released_plugin
    cells = command(environment, "parity", "--backend", "aten")
    assert {cell["op"] for cell in cells if cell["status"] == "passed"} == {"attention", "rms_norm"}
    run = python(
        "-c",
        "import opreg, torch\n"
        "x, weight = torch.tensor([[2.0, -2.0]]), torch.ones(2)\n"
        "theirs = opreg.registry.get('rms_norm')\n"
        "print(theirs.explain(x, weight).backend, theirs(x, weight, eps=0.0).tolist())\n"
        "with opreg.registry.use(prefer=['torch'], strict=True):\n"
        "    print(opreg.rms_norm(x, weight, 0.0, weight_offset=1.0).tolist())\n",
        **environment,
    )
    assert run.stdout.splitlines() == ["aten [[1.0, -1.0]]", "[[2.0, -2.0]]"], run.stderr
    assert run.stderr.count("opreg.rms_norm stays the built-in one") == 1


@pytest.mark.parametrize("first_import", ["opreg", "opreg_aten", "opreg_cpp", "opreg_cuda", "opreg_triton"])
@pytest.mark.parametrize("place", [0, 99], ids=["found first", "found last"])
def test_the_released_plugin_harms_no_backend_in_any_order_of_imports(with_released_plugin, place, first_import):
    site = with_released_plugin["PYTHONPATH"].partition(os.pathsep)[0]
    run = python(
        "-c",
        f"import sys; sys.path.insert({place}, {site!r})\n"
        f"import {first_import}, opreg, torch\n"
        "rows = torch.ones(1, 2), torch.ones(2)\n"
        "print(opreg.rms_norm.explain(*rows).backend, opreg.registry.get('rms_norm').explain(*rows).backend)\n",
    )
    assert run.stdout == "cpp aten\n", run.stderr
    assert "skipping backend" not in run.stderr


@pytest.mark.sweep
def test_the_plugin_of_release_0_2_passes_its_parity_cells(tmp_path):
    cells = command(install(DATA / "release-0.2.0" / "plugin", tmp_path), "parity", "--backend", "aten")
    assert {cell["op"] for cell in cells if cell["status"] == "passed"} == {"attention", "layer_norm"}


def test_a_plugin_that_fails_to_import_is_reported_and_harms_nothing(tmp_path):
    (metadata := tmp_path / "broken-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[opreg.backends]\nbroken = opreg_broken\n")
    (tmp_path / "opreg_broken.py").write_text("import a_missing_library\n")
    run = python(
        "-m",
        "opreg",
        "explain",
        "rope",
        "--device",
        "cpu",
        PYTHONPATH=os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]),
    )
    assert (run.returncode, run.stderr.count("a_missing_library")) == (0, 1)
    assert "served by cpp" in run.stdout
