"""Which modules a machine without a compiler may load. The compiler is a script, for speed."""

import platform

import pytest

from opreg import ConfigError, kit
from opreg.kit import build
from opreg_cpp import compiler, processors

WRITE = 'for output; do :; done; echo "$0" > "$output"'


@pytest.fixture
def source(tmp_path):
    (tmp_path / "word.h").write_text("first")
    (tmp_path / "kernel.cpp").write_text('#include "word.h"\n')
    return tmp_path / "kernel.cpp"


def built(source, target, program="sh"):
    return build.build(kit.Toolchain((program, "-c", WRITE, target), "1.0", target), source, source.parent / "cache")


def found(source, *targets, **options):
    """The target of the module that is taken."""
    try:
        library = build.build(kit.NoCompiler("install it", targets), source, source.parent / "cache", **options)
    except build.NotBuiltError as error:
        assert str(error) == "install it"
        return None
    return library.read_text().strip()


def test_the_best_module_that_the_machine_runs_is_taken(source):
    built(source, "avx2"), built(source, "avx512_bf16")
    assert found(source, "amx", "avx512_bf16", "avx512", "avx2") == "avx512_bf16"
    assert found(source, "avx512", "avx2") == "avx2"
    assert found(source, "avx512") is found(source, "sse4") is found(source) is None


def test_no_module_is_taken_of_other_sources_flags_or_releases(source, monkeypatch):
    built(source, "avx2")
    assert found(source, "avx2") == "avx2"
    assert found(source, "avx2", flags=["-DOTHER"]) is found(source, "avx2", depends_on="2.0") is None
    with monkeypatch.context() as patch:
        patch.setattr(build, "_release", lambda: "99.0")
        assert found(source, "avx2") is None
    source.with_name("word.h").write_text("second")
    assert found(source, "avx2") is None


def test_a_damaged_module_is_not_taken(source):
    built(source, "avx2").write_text("av")
    assert found(source, "avx2") is None


def test_the_same_compiler_at_another_path_builds_nothing_again(source, tmp_path):
    (tmp_path / "sh").symlink_to(kit.find_program("sh"))
    assert built(source, "avx2") == built(source, "avx2", str(tmp_path / "sh"))


@pytest.mark.parametrize("target", ["", "../up", "a-b", "*", "x" * 41])
def test_a_target_is_a_plain_word(target):
    with pytest.raises(ConfigError, match="a target has"):
        kit.Toolchain(("cc",), "", target)


AVX2 = "__SSE2__ __SSE4_1__ __SSE4_2__ __AVX2__ __BMI2__ __F16C__ __FMA__"
AVX512 = f"{AVX2} __AVX512F__ __AVX512BW__ __AVX512DQ__ __AVX512VL__"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86's instruction sets")
@pytest.mark.parametrize(
    ("macros", "last_flag", "target"),
    [
        ("__SSE2__", "-msse2", "sse2"),
        (AVX2, "-mfma", "avx2"),
        (f"{AVX2} __AVX512F__", "-mfma", "avx512"),  # a flag of the user's may have added it
        (f"{AVX512} __AVX512BF16__", "-mavx512bf16", "avx512_bf16"),
        (f"{AVX512} __AVX512BF16__ __AMX_TILE__ __AMX_BF16__", "-mamx-bf16", "amx"),
    ],
)
def test_a_module_is_named_for_all_the_instructions_that_it_may_hold(macros, last_flag, target):
    assert (processors.flags_for(macros.split())[-1], processors.target_of(macros.split())) == (last_flag, target)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86's instruction sets")
@pytest.mark.parametrize(("flag", "target"), [("", "amx"), ("-mno-amx-bf16", "avx512_bf16"), ("-mno-avx512f", "avx2")])
def test_a_newer_processor_builds_for_an_older_one_if_cxx_says_so(flag, target, monkeypatch):
    monkeypatch.setattr(processors, "NATIVE", "-march=sapphirerapids")
    assert compiler._toolchain.__wrapped__("c++", *flag.split()).target == target


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86's instruction sets")
def test_a_processor_runs_its_own_set_and_the_earlier_ones(monkeypatch):
    skylake = "fpu sse2 sse4_1 sse4_2 avx2 bmi2 f16c fma avx512f avx512bw avx512dq avx512vl amx_tile"
    monkeypatch.setattr(processors, "_features", lambda: set(map(processors._plain, skylake.split())))
    assert processors.runnable() == ("avx512", "avx2", "sse4", "sse2")
