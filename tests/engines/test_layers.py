"""The norms and gates that `apply` swaps, against the model's own."""

import copy
import pickle

import pytest
import torch
from torch.nn.utils import parametrize
from torch.testing import assert_close

import opreg
from engines.tiny import TINY, add_plain_backend, assert_same, transformers
from support import needs_torchscript

TOKENS = torch.tensor([[8, 3, 21, 40, 8]])
GATES = {"phi3": "silu", "glm": "gelu", "glm4": "gelu_pytorch_tanh"}


def eager_model(model_type):
    keys = {"num_local_experts": 2, "num_experts_per_tok": 1} if model_type == "gpt_oss" else {}
    keys |= {"hidden_act": GATES[model_type]} if model_type in GATES else {}
    config = transformers.AutoConfig.for_model(model_type, **TINY, **keys, head_dim=32, rms_norm_eps=0.1)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(weight, std=0.5)
    return model


def operators_used(registry):
    return {why.op for why in registry.report()}


@pytest.mark.parametrize("model_type", ["qwen3", "gemma3_text", "gpt_oss", *GATES])
def test_swapped_layers_give_the_models_own_loss_and_gradients(model_type, scratch_registry):
    eager, found = eager_model(model_type), []
    for model in (opreg.transformers.apply(copy.deepcopy(eager)), eager):
        loss = model(TOKENS, labels=TOKENS).loss
        found.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
    assert_close(*found, rtol=1e-4, atol=1e-5)
    assert operators_used(scratch_registry) >= {"rms_norm", *(["act_and_mul"] if model_type in GATES else [])}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_its_state_and_is_switched_back_on_its_own(clone, scratch_registry):
    eager = eager_model("phi3").bfloat16()
    model = opreg.transformers.apply(opreg.transformers.apply(copy.deepcopy(eager)))
    twin = clone(model)
    assert_close(twin.state_dict(), eager.state_dict(), rtol=0, atol=0)
    assert repr(twin) == repr(eager)
    twin.set_attn_implementation("eager")
    assert torch.equal(twin(TOKENS).logits, eager(TOKENS).logits)
    assert not operators_used(scratch_registry)
    clone(model)(TOKENS)
    assert operators_used(scratch_registry) == {"attention", "rms_norm", "act_and_mul"}


def test_a_norm_with_other_code_is_left_alone():
    eager = eager_model("llama")

    class Doubled(type(eager.model.norm)):
        def forward(self, hidden_states):
            return 2 * super().forward(hidden_states)

    eager.model.norm.__class__ = Doubled
    eager.model.layers[0].input_layernorm.forward = torch.tanh
    assert_same([eager, opreg.transformers.apply(copy.deepcopy(eager))], lambda model: model(TOKENS).logits)


@pytest.mark.parametrize(
    ("model_type", "name", "method"),
    [
        ("llama", "model.norm", "forward"),
        ("gemma3_text", "model.norm", "_norm"),
        ("phi3", "model.layers.0.mlp", "forward"),
    ],
)
def test_a_class_that_is_patched_after_apply_runs_its_patch(model_type, name, method, monkeypatch):
    eager = eager_model(model_type)
    model = opreg.transformers.apply(copy.deepcopy(eager))
    model(TOKENS)
    monkeypatch.setattr(type(eager.get_submodule(name)), method, lambda self, x: x.tanh())
    assert_same([eager, model], lambda model: model(TOKENS).logits)


def test_layers_run_their_own_code_where_no_backend_may_serve_them(scratch_registry):
    add_plain_backend()
    eager = eager_model("phi3")
    with scratch_registry.use(prefer="plain", strict=True):
        assert_same([eager, opreg.transformers.apply(copy.deepcopy(eager))], lambda model: model(TOKENS).logits)
    assert operators_used(scratch_registry) == {"attention"}


def test_a_float32_norm_in_a_bfloat16_model_still_gives_float32():
    model, seen = opreg.transformers.apply(eager_model("llama")).bfloat16(), []
    model.model.norm.float()
    model.model.norm.register_forward_hook(lambda *args: seen.append(args[2].dtype))
    model.model(TOKENS)
    assert seen == [torch.float32]


def test_a_hook_on_the_activation_still_runs():
    model, seen = opreg.transformers.apply(eager_model("phi3")), []
    model.model.layers[0].mlp.activation_fn.register_forward_hook(lambda *args: seen.append(args[2].shape))
    model(TOKENS)
    assert seen == [(1, 5, 64)]


def test_a_parametrization_of_a_norm_can_still_be_removed():
    eager = eager_model("llama")
    parametrize.register_parametrization(eager.model.norm, "weight", torch.nn.Tanh())
    expected = eager(TOKENS).logits
    parametrize.remove_parametrizations(opreg.transformers.apply(eager).model.norm, "weight")
    assert_close(eager(TOKENS).logits, expected, rtol=1e-3, atol=1e-3)


def test_torch_fx_traces_a_swapped_norms_own_code():
    norm, x = opreg.transformers.apply(eager_model("llama")).model.norm, torch.randn(2, 128)
    assert_close(torch.fx.symbolic_trace(norm)(x), norm(x))


@needs_torchscript
@pytest.mark.filterwarnings("ignore")
def test_torch_jit_scripts_a_swapped_norm():
    eager, x = eager_model("llama"), torch.randn(2, 128)
    norm = opreg.transformers.apply(copy.deepcopy(eager)).model.norm
    assert_close(torch.jit.script(norm)(x), eager.model.norm(x))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module)), lambda same: same])
@pytest.mark.parametrize("name", ["model.norm", "model.layers.0.mlp"])
def test_a_swapped_module_follows_the_model_that_calls_it(name, clone, scratch_registry):
    eager = eager_model("phi3")
    donor, switched_back = (opreg.transformers.apply(copy.deepcopy(eager)) for _ in range(2))
    switched_back.set_attn_implementation("eager")
    with torch.no_grad():
        donor(TOKENS)
    for model in (switched_back, eager):
        model.set_submodule(name, clone(donor.get_submodule(name)))
        weight = next(model.get_submodule(name).parameters())
        (slope,) = torch.autograd.grad(model(TOKENS, labels=TOKENS).loss, weight, create_graph=True)
        assert torch.autograd.grad(slope.square().sum(), weight)[0].any()  # which opreg's operators refuse
