"""info, explain, parity, warmup, tune and bench."""

import json
import tomllib

import pytest
from torch.profiler import ProfilerActivity, profile

from opreg import registry
from opreg.cli.model import model
from opreg.kit import Extent
from opreg.runtime.dispatch.state import state
from opreg.tuning.timing import Timing
from opreg.tuning.tuner import beats
from support import DATA, python

SMALL = ["--device", "cpu", "--query-heads", 2, "--kv-heads", 1, "--dtype", "float32"]
# Two backends for merge_attention: one right and slow, one that skips the work.
PLANTED = """
import time
import opreg_reference
from opreg.cli.model import model
from opreg import registry
from opreg.runtime.dispatch.state import state

registry.add_backend("slow", rank=1)
registry.add_backend("hasty", rank=2)

@registry.implement("merge_attention", backend="slow")
def slow(out_a, lse_a, out_b, lse_b):
    time.sleep(0.01)
    return opreg_reference.merge_attention(out_a, lse_a, out_b, lse_b)

@registry.implement("merge_attention", backend="hasty")
def hasty(out_a, lse_a, out_b, lse_b):
    return out_a.clone(), lse_a.clone()
"""
MERGE = ["merge_attention", "--device", "cpu", "--dtype", "float32"]


@pytest.fixture
def planted(tmp_path):
    (tmp_path / "planted.py").write_text(PLANTED)
    return ["--import", tmp_path / "planted.py"]


@pytest.fixture
def gemma(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((DATA / "model_configs.json").read_text())["Gemma-2-9B"])
    )
    return ["--model-config", tmp_path / "config.json"]


def test_info_says_where_each_value_came_from_and_how_to_close_a_gap(opreg_command, monkeypatch, tmp_path):
    monkeypatch.setenv("OPREG_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("OPREG_PREFER", "torch")
    monkeypatch.setenv("CXX", "no-such-compiler")
    facts = json.loads(opreg_command("info", "--json", "--config", "debug", "--device", "cpu").out)
    assert facts["config"]["prefer"] == {"value": ["torch"], "from": "the environment"}
    assert facts["config"]["verify"]["from"].endswith("debug.toml")
    assert facts["operators"]["rope"]["torch"] == {"dtypes": ["float32", "float16", "bfloat16"], "gap": None}
    assert (
        "cpp: no C++ compiler 'no-such-compiler': run `apt install g++`" in opreg_command("info", "--device", "cpu").out
    )


def test_explain_gives_the_choice_and_each_losers_reason(opreg_command, gemma):
    (why,) = json.loads(opreg_command("explain", "attention", "--tokens", 64, "--json", *SMALL).out)
    assert (why["backend"], set(why["rejected"])) == ("cpp", {"cuda", "triton", "fla", "flashinfer", "sdpa", "torch"})
    assert "served by cpp" in opreg_command("explain", "paged_attention", "--device", "cpu", *gemma).out


def test_parity_exits_with_1_on_a_mismatch(opreg_command, planted):
    good = opreg_command("parity", "--op", "merge_attention", "--backend", "torch", "--device", "cpu", "--cases")
    small = [case for case in state.catalog.spec("merge_attention").cases if not case.large]
    assert (good.status, good.out.splitlines()[-1]) == (0, f"{3 * len(small)} passed, 0 declined, 0 failed")
    bad = opreg_command("parity", "--backend", "hasty", "--json", *planted)
    assert (bad.status, json.loads(bad.out)[0]["status"]) == (1, "failed")


@pytest.mark.parametrize(("gpu", "chosen"), [("H100", "cuda"), ("a100", "cuda"), ("mi300x", "triton")])
def test_explain_answers_for_a_gpu_that_is_not_here(opreg_command, gpu, chosen):
    (why,) = json.loads(opreg_command("explain", "paged_attention", "--tokens", 2048, "--gpu", gpu, "--json").out)
    if "not found" in why["rejected"].get("cuda", "") or "not installed" in why["rejected"].get("triton", ""):
        pytest.skip("needs nvcc and Triton")
    assert (why["device"], why["backend"]) == ("cuda:0", chosen)


@pytest.mark.parametrize("op", ["rope", "rope_kv_write", "attention", "paged_attention"])
def test_explain_allocates_nothing_even_for_a_cache_of_a_terabyte(opreg_command, op):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        assert not opreg_command("explain", op, "--device", "cpu", "--tokens", 256, "--context", 2**20).status
    assert max(event.cpu_memory_usage for event in profiler.events()) < 2**20


@pytest.mark.parametrize(
    "command", ["parity --backend cuda", "parity --op mrope --backend torch,flashinfer", "bench --backend cuda"]
)
def test_a_run_that_checked_nothing_is_no_success(opreg_command, command):
    run = opreg_command(*command.split(), "--device", "cpu")
    assert (run.status, "error: nothing was" in run.err) == (2, True)


def test_warmup_builds_a_layers_default_call_too(opreg_command):
    prepared = set()

    @registry.implement("rope", backend="mine", features=["strided"], prepare=lambda call: prepared.add(call.inplace))
    def rope(plan, positions, query, key, head_size, cos_sin_cache, *, inplace=False): ...

    with registry.use(prefer=["mine"]):
        assert not opreg_command("warmup", "--op", "rope", "--tokens", 1, *SMALL).status
    assert prepared == {False, True}


def test_warmup_covers_decodes_draft_tokens_and_a_prompt(opreg_command):
    longest = set()

    @registry.implement(
        "paged_attention", backend="mine", prepare=lambda call: longest.add(Extent.of(call).longest_query)
    )
    def attend(plan, query, key_cache, value_cache, batch, *, causal=True):
        return query.clone()

    with registry.use(prefer=["mine"]):
        assert not opreg_command(
            "warmup", "--op", "paged_attention", "--tokens", "2,300", "--context", 20, *SMALL
        ).status
    assert longest == {1, 2, 4, 8, 16, 32, 64, 128, 300, 4096}


def test_tune_rejects_a_fast_wrong_backend_and_a_new_process_obeys_its_profile(opreg_command, planted):
    run = json.loads(opreg_command("tune", "--op", *MERGE, "--tokens", "1,8", "--json", *planted).out)
    assert [rejection["backend"] for rejection in run["rejected"]] == ["hasty"]
    with open(run["profile"], "rb") as file:  # noqa: PTH123
        saved = tomllib.load(file)
    assert (saved["version"], saved["rules"][0]["prefer"]) == (1, ["torch", "slow"])
    assert "torch comes first, by a rule in" in python("-m", "opreg", "explain", *MERGE, *planted).stdout


def test_tuning_again_and_again_loses_nothing_that_the_user_wrote(opreg_command, tmp_path):
    path, own = tmp_path / "profile.toml", 'prefer = ["torch"]\n'
    command = "tune", "--op", *MERGE, "--tokens", 1, "--output", path
    path.write_text(own)
    opreg_command(*command)
    path.write_text(f'strict = true\ndisable = ["cpp"]\n{path.read_text()}')
    for _ in range(2):
        assert opreg_command(*command).status == 0
    assert tomllib.loads(path.read_text()).items() >= {"strict": True, "disable": ["cpp"]}.items()
    assert (tmp_path / "profile.toml.old").read_text() == own
    assert {each.name for each in tmp_path.glob("profile.toml.*")} == {"profile.toml.old", "profile.toml.old.1"}


def test_bench_says_when_the_config_leaves_it_no_backend(opreg_command, tmp_path):
    (config := tmp_path / "none.toml").write_text('disable = ["cpp", "torch", "triton"]')
    assert "disables every backend" in opreg_command("bench", "--op", *MERGE, "--config", config).err


@pytest.mark.parametrize("size", [-5, True, "wide"])
def test_a_config_with_an_impossible_mlp_is_refused(opreg_command, tmp_path, size):
    keys = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": size}
    (config := tmp_path / "config.json").write_text(json.dumps(keys))
    run = opreg_command("explain", "act_and_mul", "--model-config", config)
    assert (run.status, "intermediate_size" in run.err) == (2, True)


@pytest.mark.gpu
def test_a_profile_tuned_on_a_gpu_is_obeyed(opreg_command):
    options = ["rope", "--tokens", 64, "--config", "default"]
    tuned = opreg_command("tune", "--op", *options, "--json")
    assert not tuned.status, tuned.err
    run = json.loads(tuned.out)
    assert {"cuda", "triton", "torch"} <= {each["backend"] for each in run["measurements"] if each["microseconds"]}
    first = run["rules"][0]["prefer"][0]
    assert f"{first} comes first, by a rule in" in python("-m", "opreg", "explain", *options).stdout


@pytest.mark.parametrize(
    ("challenger", "wins"), [(Timing(8, 0.1), True), (Timing(9.7, 0), False), (Timing(8, 3), False)]
)
def test_a_difference_within_noise_keeps_the_order(challenger, wins):
    assert beats(challenger, Timing(10, 0.1)) == wins


def test_bench_times_the_right_backends_and_flags_the_wrong(opreg_command, planted):
    run = opreg_command("bench", "--op", *MERGE, "--tokens", 1, "--backend", "torch,hasty", "--json", *planted)
    times = {fact["backend"]: fact["microseconds"] for fact in json.loads(run.out)}
    assert (run.status, times["hasty"]) == (1, None)
    assert times["torch"] > 0


def test_after_warmup_a_new_process_compiles_nothing(device, gemma, tmp_path):
    caches = {"OPREG_CACHE_DIR": tmp_path / "native", "TRITON_CACHE_DIR": tmp_path / "triton"}
    options = ["-m", "opreg", "warmup", "--device", device, "--op", "rope_kv_write,paged_attention", *gemma]
    assert "opreg: building" in python(*options, "--tokens", "1,300", **caches).stderr
    built = set(tmp_path.rglob("*"))
    later = python(*options, "--tokens", "3,16,400", **caches)
    assert (later.returncode, later.stderr, set(tmp_path.rglob("*"))) == (0, "", built)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("explain roep", "did you mean 'rope'"),
        ("explain mrope", "never calls mrope"),
        ("explain rope --dtype int8", "unknown dtype"),
        ("explain rope --device gpu", "unknown device"),
        ("explain rope --device cuda:99", "there is no cuda:99"),
        ("explain rope --gpu h1000", "did you mean 'h100'"),
        ("explain attention --kv-heads 5", "multiple of the keys' 5 heads"),
        ("explain rope --rotary-dim 256", "even width up to 128"),
        ("explain rope --model-config nowhere.json", "No such file"),
        ("parity --backend trition", "did you mean 'triton'"),
        ("parity --import nowhere.py", "importing nowhere.py failed"),
        ("info --config debg", "did you mean 'debug'"),
        ("tune --tokens 0", "--tokens is '0'"),
        ("tune --output .", "not a regular file"),
        ("tune --output new/", "new/ is a folder"),
        ("tune --device meta", "holds no values"),
        ("bench --device meta", "holds no values"),
        ("parity --device meta", "holds no values"),
        ("bench --backend nobody", "unknown backend"),
        ("warmup --op attention_backward", "nothing was built"),
        ("warmup --cache-dtype int4", "unknown cache dtype"),
        ("warmup --kv-format int3", "unknown cache format"),
        ("warmup --kv-format int8 --cache-dtype float8_e4m3fn", "not both"),
        ("explain paged_attention --kv-format int8 --head-size 80", "multiple of 32"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(opreg_command, command, cause):
    run = opreg_command(*command.split())
    assert (run.status, run.err.count("\n")) == (2, 1)
    assert cause in run.err


def test_options_override_a_config_without_losing_its_rotated_share(tmp_path):
    sizes = {"hidden_size": 512, "num_attention_heads": 4, "max_position_embeddings": 64}
    keys = sizes | {"model_type": "phi", "partial_rotary_factor": 0.5, "attn_logit_softcapping": 50.0}
    (tmp_path / "config.json").write_text(json.dumps(keys))
    (layer,) = model(tmp_path, head_size=[64], soft_cap=0).layers
    assert (layer.head_size, layer.rotary_dim, layer.soft_cap) == (64, 32, None)


def test_a_tuned_rule_names_the_dtype_of_the_call_and_not_the_models(opreg_command):
    run = opreg_command("tune", "--op", "locate_tokens", "--tokens", 4, "--device", "cpu", "--json")
    assert {each["dtype"] for each in json.loads(run.out)["measurements"]} == {"int32"}
