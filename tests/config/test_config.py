"""Config files, the environment and tuned profiles."""

import pytest
import torch

from opreg import ConfigError, registry
from opreg.core import machine
from opreg.runtime.dispatch.state import state
from support import DATA, ROOT, case_arguments

pytestmark = pytest.mark.usefixtures("scratch_registry")
TEXT = 'prefer = ["torch"]\n\n[[rules]]\nop = "rope"\ndtype = "float16"\nmax_tokens = 7\nprefer = ["cpp"]\n'


def chosen(dtype=torch.float32, case=None):
    return registry.get("rope").explain(**case_arguments("rope", case, dtype=dtype)).backend


@pytest.fixture
def file(tmp_path):
    def write(content, name="a config.toml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.replace("\n", "\r\n"),
        "\ufeff" + TEXT,
        TEXT.upper(),
        "# A sentence. " * 100 + "\n" + TEXT.replace("7", "7  # " + "." * 100),
        TEXT.replace("float16", "fp16").replace("max_", "max-"),
    ],
    ids=["clean", "CRLF", "BOM", "upper case", "many dots", "other spellings"],
)
def test_a_rule_matches_by_operator_dtype_and_tokens(content, file):
    registry.configure(file(content))
    assert [chosen(torch.float16), chosen(), chosen(torch.float16, "batch of sequences")] == ["cpp", "torch", "torch"]


def test_the_nearer_source_wins(file, monkeypatch):
    hardware = machine.hardware(torch.device("cpu"))
    tuned = f'[made_on]\ndevice = "cpu"\nhardware = "{hardware}"\n[[rules]]\nprefer = ["torch"]'
    order = [chosen()]
    for name, value in {
        "PROFILE": file(tuned, "tuned.toml"),
        "CONFIG": file('prefer = ["cpp"]'),
        "PREFER": "Torch, cpp",
    }.items():
        monkeypatch.setenv(f"OPREG_{name}", str(value))
        registry.configure()
        order.append(chosen())
    with registry.use(prefer=["cpp"]):
        assert [*order, chosen()] == ["cpp", "torch", "cpp", "torch", "cpp"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("prefer = [", "not valid TOML"),
        ('perfer = ["torch"]', "unknown key 'perfer'; did you mean 'prefer'"),
        ('disable = ["tritn"]', r"disable\[0\]: unknown backend 'tritn'; did you mean 'triton'"),
        ('[[rules]]\nop = "roep"\nprefer = ["torch"]', r"rules\[0\].op: .*did you mean 'rope'"),
        ('[[rules]]\ndtype = "bflaot16"\nprefer = ["torch"]', "did you mean 'bfloat16'"),
        ('[[rules]]\nop = "rope"', r"rules\[0\].prefer: Field required"),
        ('[[rules]]\nprefer = ["torch"]\nverify = true', "move it above"),
        ("strict = 3", "strict: "),
        ("version = 2", "needs a newer opreg"),
        (TEXT.encode("utf-16"), "save it as UTF-8"),
        ("#" * 2**21, "at most"),
        ('profile = "~no-such-user/p.toml"', "profile: .*home folder that is unknown"),
        ('profile = "a\\u0000b"', "profile: .*NUL"),
        ("\nverify" + ".a" * 500_000 + " = 1", "line 2 has more than 64 dots"),
        ("verify = " + "{a = " * 200 + "1" + "}" * 200, "verify: .*boolean"),
        ("[[rules]]\ndevice = " + ("[\n{" + "a." * 60 + "a = ") * 30 + "1" + "}]" * 30, "nested too deeply"),
        ("version = 0x" + "f" * 9000, "needs a newer opreg"),
        ("prefer = [" + '"x",' * 200_000 + "]", r"prefer\[0\]: unknown backend"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_and_leaves_the_old_config_in_force(content, cause, file):
    registry.configure(file(TEXT, "good.toml"))
    with pytest.raises(ConfigError, match=f"a config.toml.*{cause}"):
        registry.configure(file(content))
    assert chosen() == "torch"


@pytest.mark.parametrize(
    "content",
    ['prefer = ["{}"]', "{} = 1", 'verify = "{}"', '[[rules]]\ndtype = "{}"', 'profile = "~{}"', "[{}]\n[{}]"],
)
def test_a_huge_name_is_not_echoed_whole(content, file):
    with pytest.raises(ConfigError, match=r"a config\.toml") as raised:
        registry.configure(file(content.replace("{}", "x" * 500_000)))
    assert len(str(raised.value)) <= 1000


@pytest.mark.parametrize(("path", "cause"), [("~no-such-user/c.toml", "home folder"), ("a\0.toml", "NUL")])
def test_a_path_that_names_no_file_is_refused_for_a_config_and_reported_for_a_profile(path, cause, caplog):
    with pytest.raises(ConfigError, match=cause):
        registry.configure(path)
    with registry.use(profile=path):
        assert chosen() == "cpp"
    assert cause in caplog.text


def test_a_misspelt_variable_or_override_is_an_error(monkeypatch):
    with pytest.raises(ConfigError, match="did you mean 'verify'"), registry.use(verfy=True):
        pass
    monkeypatch.setenv("OPREG_PREFFER", "torch")
    with pytest.raises(ConfigError, match="did you mean OPREG_PREFER"):
        registry.configure()


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("default", "prefer", ()),
        ("debug", "verify", True),
        ("flashinfer", "prefer", ("flashinfer",)),
        ("no-compiler", "disable", ("cuda", "flashinfer", "cpp")),
    ],
)
def test_a_ready_config_is_found_by_name_and_serves_a_call(name, key, value):
    registry.configure(name)
    assert state.policy()[key] == value
    assert registry.get("rope")(**case_arguments("rope"))[0].isfinite().all()


def test_nothing_is_read_from_the_working_directory(file, tmp_path, monkeypatch):
    for name in ("default", "default.toml", "opreg.toml", "profile.toml", ".env"):
        file("OPREG_PREFER=torch", name)
    monkeypatch.chdir(tmp_path)
    registry.configure("default")
    assert chosen() == "cpp"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('[made_on]\ndevice = "cpu"\nhardware = "Z80"\n[[rules]]\nprefer = ["torch"]', "tuned on Z80"),
        ("[made_o", "not valid TOML"),
    ],
)
def test_a_foreign_or_damaged_profile_is_reported_once_and_not_used(content, cause, file, caplog):
    with registry.use(profile=file(content)):
        assert chosen() == chosen(torch.float16) == "cpp"
    assert caplog.text.count(cause) == 1


def test_files_of_format_1_open_whole(monkeypatch):
    """These files stay as they are for good."""
    monkeypatch.setattr(machine, "hardware", lambda device: "AMD EPYC")
    registry.configure(DATA / "format-1" / "config.toml")
    policy = state.policy()
    assert [policy[key] for key in ("disable", "strict", "verify", "check_indices", "graph_safe")] == [
        ("flashinfer",),
        False,
        True,
        True,
        True,
    ]
    assert list(policy.preferred("paged_attention", torch.device("cuda"), torch.bfloat16, 2)) == ["cuda", "triton"]
    assert [chosen(torch.bfloat16), chosen(torch.bfloat16, "batch of sequences")] == ["torch", "cpp"]


def test_the_default_file_spells_out_the_defaults():
    keys = ("prefer", "disable", "strict", "verify", "check_indices", "graph_safe", "rules", "profile")
    defaults = [state.policy()[key] for key in keys]
    registry.configure(ROOT / "configs" / "default.toml")
    assert [state.policy()[key] for key in keys] == defaults
