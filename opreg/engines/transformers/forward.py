"""What surrounds the `forward` of a switched model and of each of its sub-models, whoever calls it."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial, update_wrapper, wraps
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from opreg.engines.transformers import scope
from opreg.engines.transformers.call import ModelCall
from opreg.engines.transformers.configs import NAME, WITH_FALLBACK, copied_configs
from opreg.engines.transformers.memo import with_version
from opreg.engines.transformers.packing import check_cache, check_separated, mark_caches, prepare_packing
from opreg.engines.transformers.padding import padding_keywords
from opreg.engines.transformers.recurrent import wrap_functions
from opreg.engines.transformers.refusal import Refusal
from opreg.engines.transformers.subclass import Mixin, subclass


class Switched(Mixin):
    opreg_names: tuple[str, ...]  # of the positional parameters of `forward`
    opreg_takes_any: bool  # whether it has **kwargs
    opreg_takes_positions: bool
    opreg_skips_padding = False
    opreg_copies: Sequence[PreTrainedConfig] = ()
    opreg_last_attention: str | None = None  # the implementation under which those copies were found

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if Switched not in cls.__bases__:  # such as the class that FSDP makes of this one
            return
        theirs: Any = cls.__bases__[1]
        wrap_functions(theirs)
        parameters = inspect.signature(theirs.forward).parameters.values()
        cls.opreg_names = tuple(each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD)[1:]
        cls.opreg_takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)
        forwards = [vars(base)["forward"] for base in theirs.__mro__ if "forward" in vars(base)]
        hands_down = forwards if cls.opreg_takes_any else forwards[:1]
        cls.opreg_takes_positions = any("position_ids" in inspect.signature(each).parameters for each in hands_down)

        @wraps(theirs.forward)  # `generate` and the Trainer read its signature
        def forward(self: Any, *args: Any, **keywords: Any) -> Any:
            return _run(self, super(cls, self).forward, *args, **keywords)

        cls.forward = forward


def switch_forward(model: PreTrainedModel) -> None:
    if not isinstance(model, Switched):
        own_class: type = type(model)
        model.__class__ = subclass(Switched, own_class)  # type: ignore[assignment]
        if patched := vars(model).get("forward"):  # as under a device_map. It calls the former class's
            model.forward = update_wrapper(partial(_run, model, patched), patched, updated=())
    _find_copies(model)


def _find_copies(model: Any) -> None:
    model.opreg_copies, model.opreg_last_attention = copied_configs(model), model.config._attn_implementation


def _run(model: Any, forward: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    name, is_compiling = model.config._attn_implementation, torch.compiler.is_compiling()
    if name != model.opreg_last_attention and not is_compiling:
        _find_copies(model)
    for config in model.opreg_copies:  # or one implementation would get the masks of another
        if config._attn_implementation != name:
            config._attn_implementation_internal = name

    call, outer = ModelCall(model, list(args), keywords), scope.current()
    is_opreg, packing = name in (NAME, WITH_FALLBACK), None if outer is None else outer.packing
    inherited = packing
    if is_opreg:
        if keywords.get("output_attentions"):  # not every model tells its attention
            raise Refusal("output_attentions")
        if not is_compiling and call.get("attention_mask") is not None:
            call.set("attention_mask", with_version(call.get("attention_mask")))
        if model.opreg_skips_padding:
            keywords.update(padding_keywords(call))
        check_cache(call)
        packing = prepare_packing(call, inherited)
    if is_compiling and packing is None:  # a graph break inside `try` would leave this frame uncompiled
        return forward(*call.args, **keywords)

    scope.thread.scope = scope.Scope(is_opreg, packing, scope.PassId() if outer is None else outer.pass_id)
    try:
        output = forward(*call.args, **keywords)
    finally:
        scope.thread.scope = outer
    if packing is None or packing is inherited:
        return output
    mark_caches(call, packing, output)
    return check_separated(model, packing, output)
