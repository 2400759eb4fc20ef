"""What the core allows a backend and an operator: variants, failures, dtypes, devices, caches and backward passes."""

import inspect
import pickle

import pytest
import torch
from torch import Tensor

import opreg
import opreg_reference as reference
from opreg import Case, ConfigError, InvalidInputError, NoBackendError, OpSpec, RotaryEmbedding, registry
from opreg.parity.matrix import cells
from support import case_arguments

pytestmark = pytest.mark.usefixtures("plugins_first")


def add(variant, mark, **claims):
    @registry.implement("attention", backend="mine", variant=variant, **claims)
    def marked(query, key, value, *, causal=False):
        return torch.full_like(query, mark)


def qkv(tokens):
    return torch.ones(3, tokens, 1, 4)


def declare(function, make, **fields):
    primary = next(iter(inspect.signature(function).parameters))
    registry.declare(OpSpec(function.__name__, function, primary=primary, cases=[Case("plain", make)], **fields))
    registry.implement(function.__name__, backend="mine", features=["strided"])(function)
    return registry.get(function.__name__)


def test_variants_are_asked_in_order_and_explain_names_the_one_that_serves():
    add("short", 2, declines=lambda call: "too long" if call.query.shape[0] > 6 else None)
    add("any", 3)
    assert [opreg.attention(*qkv(tokens)).mean() for tokens in (6, 7)] == [2, 3]
    why = opreg.attention.explain(*qkv(7))
    assert (why.backend, why.variant, why.rejected_variants) == ("mine", "any", {"short": "too long"})
    assert "served by mine, variant any\n  mine/short: too long" in str(why)
    assert [each.variant for each in registry.report()] == ["short", "any"]


def test_a_backend_whose_variants_all_decline_gives_each_ones_reason():
    add("half", 2, dtypes=[torch.float16])
    add("short", 3, declines=lambda call: "too long")
    assert opreg.attention.explain(*qkv(7)).rejected["mine"] == "half: takes float16, not float32; short: too long"


def test_a_variant_can_be_named_compiled_and_pickled():
    add("first", 2)
    add("second", 3)
    second = registry.get("attention", backend="mine", variant="second")
    assert torch.compile(lambda rows: second(*rows), fullgraph=True, backend="eager")(qkv(5)).mean() == 3
    assert pickle.loads(pickle.dumps(second)) is second
    with pytest.raises(NoBackendError, match="did you mean 'second'"):
        registry.get("attention", backend="mine", variant="secnod")


def test_parity_checks_a_variant_that_an_earlier_one_hides():
    registry.implement("attention", backend="mine", variant="right")(reference.attention)
    add("wrong", 3)
    outcome = next(cells(["attention"], ["mine"], [torch.device("cpu")])).run()
    assert (outcome.status, outcome.reason[:29]) == ("failed", "backend 'mine/wrong' is wrong")


def test_a_second_unnamed_function_replaces_the_first_with_a_warning_but_the_same_one_in_silence():
    add(None, 2)
    add(None, 3)
    with pytest.warns(UserWarning, match="give each a variant"):
        registry.implement("attention", backend="mine")(lambda query, key, value, *, causal=False: query * 4)
    assert opreg.attention(*qkv(7)).mean() == 4


def test_a_failed_build_disables_only_its_own_implementation():
    @registry.implement("attention", backend="mine", variant="broken", prepare=lambda call: 1 / 0)
    def unbuilt(plan, query, key, value, *, causal=False): ...

    add("sound", 3)
    registry.implement("merge_attention", backend="mine")(reference.merge_attention)
    assert opreg.attention(*qkv(7)).mean() == 3
    assert "ZeroDivisionError" in opreg.attention.explain(*qkv(7)).rejected_variants["broken"]
    assert opreg.merge_attention.explain(**case_arguments("merge_attention")).backend == "mine"


def test_an_operator_names_its_dtypes():
    def increment(x: Tensor) -> Tensor:
        return x + 1

    operator = declare(increment, lambda inputs: {"x": inputs.tensor([1, 2])}, dtypes=[torch.int32, torch.float64])
    assert operator(torch.tensor([4], dtype=torch.int32)).item() == 5
    assert [(cell.row[3], cell.run().status) for cell in cells(["increment"], devices=[torch.device("cpu")])] == [
        ("int32", "passed"),
        ("float64", "passed"),
    ]
    assert registry.get("increment", dtype="int32") is operator
    with registry.use(rules=[{"dtype": "int32", "prefer": ["mine"]}], strict=True):
        assert operator.explain(torch.tensor([4], dtype=torch.int32)).backend == "mine"
    with pytest.raises(InvalidInputError, match="must be int32 or float64"):
        operator(torch.ones(1))


def test_an_operator_names_the_arguments_that_may_lie_elsewhere():
    def lengths(x: Tensor, near: Tensor, far: Tensor) -> Tensor:
        return x + len(near) + len(far)

    x, elsewhere = torch.zeros(1), torch.zeros(2, device="meta")
    operator = declare(lengths, lambda inputs: {}, anywhere=["far"])
    assert operator(x, x, elsewhere).item() == 3
    with pytest.raises(InvalidInputError, match="near is on meta"):
        operator(x, elsewhere, x)


def test_a_written_argument_that_is_no_cache_compiles_once_for_all_token_counts():
    def accumulate(x: Tensor, residual: Tensor) -> None:
        residual += x

    operator = declare(accumulate, lambda inputs: {}, results=(), writes=["residual"])
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x, residual: operator(x, residual), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for tokens in (3, 5, 9):
        with torch.compiler.set_stance("default" if tokens == 3 else "fail_on_recompile"):
            compiled(torch.ones(tokens, 4), residual := torch.ones(tokens, 4))
        assert (residual == 2).all()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"writes": ["y"]}, "written argument 'y'"), ({"caches": ["x"]}, "cache 'x'"), ({"dtypes": ["int8"]}, "dtypes")],
)
def test_a_declaration_that_names_what_it_lacks_is_refused(fields, cause):
    def same(x: Tensor) -> Tensor: ...

    with pytest.raises(ConfigError, match=cause):
        declare(same, lambda inputs: {}, **fields)


def test_a_backend_can_implement_the_backward_pass_and_never_misses_an_option():
    @registry.implement("attention_backward", backend="mine", features=["strided"])
    def marked(query, key, value, output, lse, grad_output, *, causal=False):
        return torch.full_like(query, 7), torch.zeros_like(key), torch.zeros_like(value), None

    def gradient(**options):
        query = torch.randn(5, 1, 4, requires_grad=True)
        return torch.autograd.grad(opreg.attention(query, *qkv(5)[1:], **options).sum(), query)[0].mean().item()

    assert [gradient(), gradient(soft_cap=3.0)] == [7, pytest.approx(0, abs=1e-5)]


def test_the_backward_operator_takes_every_option_of_attention():
    forward, backward = (
        inspect.signature(each).parameters for each in (reference.attention, reference.attention_backward)
    )
    assert [name for name in forward if forward[name] != backward.get(name)] == ["return_lse", "out"]


def test_a_strict_config_that_allows_the_forward_pass_has_a_backward_pass():
    query = torch.randn(2, 1, 8, requires_grad=True)
    with registry.use(prefer=["cpp"], strict=True, disable=["torch"]):
        assert torch.autograd.grad(opreg.attention(query, query, query).sum(), query)[0].isfinite().all()


def test_a_plugins_declaration_shadows_a_built_in_name_with_a_warning():
    def rope(x: Tensor) -> Tensor:
        return -x

    with pytest.warns(UserWarning, match=r"opreg\.rope stays the built-in one"):
        theirs = declare(rope, lambda inputs: {"x": inputs.normal(3)})
    assert theirs(torch.ones(1)).item() == -1
    assert [pickle.loads(pickle.dumps(each)) for each in (theirs, opreg.rope)] == [theirs, opreg.rope]
    layer, query = RotaryEmbedding(8, 8, 4, 100), torch.randn(1, 8)
    assert torch.equal(layer(torch.tensor([0]), query, None)[0], query)
    with pytest.raises(ConfigError, match="declared already"):
        declare(rope, lambda inputs: {})
