"""The manual's examples run, and its links lead somewhere."""

import json
import re
import runpy
import shlex
import shutil
import sys
from functools import partial

import pytest
import torch

import support_page
from benchmarks import publish
from opreg import RotaryEmbedding, registry
from opreg.runtime.dispatch.state import state
from support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md")), publish.RESULTS / "README.md"]
CONFIG = {"model_type": "llama", "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
CONFIG |= {"num_hidden_layers": 1, "max_position_embeddings": 2048, "rope_theta": 10000, "dtype": "float32"}

# Shell commands, as regular expressions. One that none of these matches runs in `make test`.
SLOW = r"opreg (warmup|tune|bench)|examples/(generate|finetune)\.py|benchmarks\.(cpu|quality)"
NOT_RUN = {
    r"^make |/pytest |-fsanitize": "it runs tests itself",
    r"^pip install": "tests/examples/test_installed.py and `make test-install` cover it",
    r"^torchrun": "tests/runtime/test_distributed.py runs it",
    r"benchmarks\.publish": "it rewrites committed files, so tests/test_benchmarks.py runs it on copies",
    r"vllm|compute-sanitizer|-m benchmarks ": "it needs a GPU",
    r"--image": "it downloads gigabytes, so tests/examples/test_generate.py runs a small random model",
    r"serve\.py": "that script is the reader's own",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands():
    lines = (line for page in PAGES for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines())
    for command in dict.fromkeys(shlex.join(shlex.split(line, comments=True)) for line in lines):
        if not any(re.search(pattern, command) for pattern in NOT_RUN):
            yield pytest.param(command, marks=[pytest.mark.sweep] if re.search(SLOW, command) else [], id=command[:70])


def run_python(page, change=lambda source: source):
    source = change("\n".join(blocks(page, "python")))
    exec(compile(source, page.name, "exec"), namespace := {"__name__": "manual"})
    assert "torch" in namespace


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page.name != "engine.md"], ids=lambda page: page.name
)
def test_a_pages_python_runs(page, scratch_registry):
    run_python(page)


@pytest.mark.sweep
def test_the_engines_python_runs(smollm2, scratch_registry, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    run_python(ROOT / "docs" / "engine.md")


@pytest.mark.sweep
@pytest.mark.parametrize("kv_format", ["k8v4", "int4", None])
def test_the_tutorial_runs_on_the_other_caches_that_it_names(kv_format, scratch_registry):
    run_python(ROOT / "docs" / "tutorial.md", lambda source: source.replace('= "int8"', f"= {kv_format!r}"))


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """The working directory, with the files that the commands name."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").mkdir()
    shutil.copytree(publish.RESULTS, tmp_path / "benchmarks" / "results")
    shutil.copy(ROOT / "README.md", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "my_kernels.py").write_text(blocks(ROOT / "docs" / "writing-a-backend.md", "python")[0])
    rope, before = RotaryEmbedding.from_config(CONFIG), torch.randn(1024, 64).half()
    after, _ = rope.forward_native(torch.arange(1024), before, None)
    cos, sin = rope.cos_sin_cache[:1024].chunk(2, dim=1)
    for name, tensor in {"before_rope": before, "after_rope": after, "cos": cos, "sin": sin}.items():
        tensor.numpy().tofile(name)


@pytest.mark.parametrize("command", list(commands()))
def test_a_shell_command_succeeds(command, readers_folder, opreg_command, monkeypatch, request):
    program, *arguments = shlex.split(command)
    if program == "opreg":
        run = opreg_command(*arguments)
        assert not run.status, run.out + run.err
        return
    assert program == "python", "add it to NOT_RUN with the reason, or run it here"
    if re.search(r"generate\.py|quality", command):
        request.getfixturevalue("smollm2")
        logging = pytest.importorskip("transformers").logging
        request.addfinalizer(partial(logging.set_verbosity, logging.get_verbosity()))  # which the script lowers
    monkeypatch.syspath_prepend(ROOT / "examples")
    is_module = arguments[0] == "-m"
    monkeypatch.setattr(sys, "argv", arguments[is_module:])
    with pytest.raises(SystemExit) as end:
        if is_module:
            runpy.run_module(arguments[1], run_name="__main__")
        else:
            runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
    assert not end.value.code


def test_the_readmes_ratios_are_in_the_table_of_ratios():
    prose = (ROOT / "README.md").read_text(encoding="utf-8").partition("## Limits")[0]
    ratio = r"\b[01]\.\d\d\b"
    assert set(re.findall(ratio, prose)) <= set(re.findall(ratio, publish.ratio_table()))


def test_the_page_of_what_runs_where_is_what_the_backends_claim():
    """If a change is meant, run `make declines` and read the difference."""
    assert support_page.PAGE.read_text(encoding="utf-8") == support_page.text()


def test_the_example_config_loads(scratch_registry, tmp_path):
    (text,) = blocks(ROOT / "docs" / "configuration.md", "toml")
    (tmp_path / "example.toml").write_text(text)
    registry.configure(tmp_path / "example.toml")
    assert state.policy()["prefer"] == ("triton",)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]
