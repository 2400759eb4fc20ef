"""The switch, which needs no vLLM."""

import subprocess
import sys
from importlib.metadata import entry_points

import pytest

from opreg import ConfigError
from opreg.engines import vllm as plugin


def test_without_the_switch_the_entry_points_import_nothing_of_vllms(monkeypatch):
    monkeypatch.delenv(plugin.SWITCH, raising=False)
    groups = ("vllm.platform_plugins", "vllm.general_plugins")
    assert all(entry_points(group=group, name="opreg") for group in groups)
    code = f"""
import sys
from importlib.metadata import entry_points
assert [entry_points(group=group)["opreg"].load()() for group in {groups}] == [None, None]
assert "vllm" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("value", "is_on"), [("1", True), (" True\r", True), ("0", False), ("OFF", False), ("", False)]
)
def test_the_switch_takes_the_usual_spellings(value, is_on, monkeypatch):
    monkeypatch.setenv(plugin.SWITCH, value)
    monkeypatch.setattr(plugin, "_declines_installation", lambda: None)
    assert (plugin.choose_platform() is not None) == is_on


def test_another_value_is_refused_where_vllm_does_not_swallow_the_error(monkeypatch):
    monkeypatch.setenv(plugin.SWITCH, "cuda")
    assert plugin.choose_platform() == "opreg.engines.vllm.make_platform"
    with pytest.raises(ConfigError, match="VLLM_USE_OPREG must be 1 or 0, not 'cuda'"):
        plugin.make_platform()


def test_another_release_of_vllm_runs_without_the_plugin_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setenv(plugin.SWITCH, "1")
    monkeypatch.setattr(plugin, "version", lambda _: "0.36.1")
    plugin.takes.cache_clear()
    assert [plugin.choose_platform(), plugin.choose_platform()] == [None, None]
    assert caplog.messages == ["opreg leaves everything to vLLM: the plug-in needs vLLM 0.35, not 0.36.1."]
