"""Which tests `make test` leaves to `make test-all`, besides those that carry the marker `sweep` themselves.

A test runs in `make test` with all of its parameters, unless `SAMPLES` says otherwise. Most of the time goes into
compilers, so a case is dear if it needs a build of its own.
"""

import math
import re
from collections import defaultdict

from opreg.runtime.dispatch.state import state

ALL = math.inf
# The start of a test's id after "tests/", as a regular expression, and how many cases of each such test to keep for
# each operator, backend and device that its ids name. The first match counts.
SAMPLES = {
    "backends/cpp/test_attention.py::test_(every_float8|random_ragged)": 0,
    "backends/cpp/test_attention.py": 1,
    "backends/cuda/test_(backward|cap_polynomial|record|schedules).py": 0,
    "backends/cuda/test_staging.py": 0,
    "backends/cuda/test_prefixes.py::test_(?!nested)": 0,
    "backends/cuda/test_prefixes.py": 1,
    "backends/cuda/test_builds.py::test_attention_compiles": 1,
    "backends/cuda/test_builds.py::.*_no_register": 0,
    "backends/cuda/test_emulated.py::.*(-latent-|delta|conv)": 0,
    "backends/test_lost_writes.py::.*interpreted": 1,
    "backends/test_native_extremes.py": 0,
    "backends/test_promises.py::test_torch_attends": 0,
    "backends/test_promises.py": 1,
    "backends/triton/test_compiles.py::.*(rope|rms_norm)-": 1,
    "backends/triton/test_(backward|compiles|extremes|float8_query|latent).py": 0,
    "backends/triton/test_launch.py": 1,
    "cli/test_commands.py::test_(after_warmup|tune_rejects)": 0,
    "cli/test_warmup.py::test_attention": 1,
    "core/test_batch.py::test_(what_is_written|many_queries|a_batch_that_changed.*(cpp|triton))": 0,
    "engines/test_architectures.py": 1,
    "engines/test_batching.py::test_generate_batch_gives": 1,
    "engines/test_compile.py::test_an_exported": 0,
    "engines/test_flash_attn.py::test_(every_function_compiles|packed_sequences_read)": 0,
    "engines/test_flash_attn_kvcache.py::test_(a_step_compiles|caches_that_are_views|numpys)": 0,
    "engines/test_flash_attn_(interface|modules).py::test_(.*compiles|qv_copies|values_may|a_float8)": 0,
    "engines/test_flash_attn_interface.py::(?!.*(refused|arguments))": 3,
    "engines/test_layers.py::test_a_(copy|float32_norm)": 0,
    "engines/test_recurrent.py::test_(generate_on|packing_is)": 1,
    "engines/test_recurrent.py": 0,
    "engines/test_transformers.py::test_(a_compiled_model|a_real_model|an_image|autocast|pixtral|the_tokens_of)": 0,
    "engines/test_(batching|flash_attn(_kvcache)?|layers|masks|transformers).py::(?!.*refused)": 2,
    "examples/test_engine.py::test_(a_decode_step|a_small_cache|images|narrow_types|warmup)": 0,
    "examples/test_engine.py": 1,
    "examples/test_generate.py": 0,
    "examples/test_installed.py::(?!test_the_wheel)": 0,
    "install/test_two_stages.py": 0,
    "kit/test_build.py::test_two_processes": 0,
    "layers/test_(families|vision).py::.*equals?_transformers": 2,
    "ops/test_extreme_options.py::(test_no_window|.*(cpp|triton))": 0,
    "ops/test_float8_query.py::(test_inductor|test_an_out_that_overlaps|.*cpp)": 0,
    "ops/test_formats.py::(test_a_compiled|test_an_invariant|.*(cpp|triton))": 0,
    "ops/test_invalid_input.py::.*cpp": 0,
    "ops/test_masks.py::(test_a_bad_mask|test_a_graph|test_an_invariant_token|.*triton)": 0,
    "ops/test_norm_and_gate.py::test_a_(gated|clamped)": 0,
    "ops/test_recurrent.py::test_(100_000|a_prompt|rejected)": 0,
    "ops/test_(extreme_options|norm_and_gate).py": 1,
    "parity/test_matrix.py::.*-torch-cpu-float32-": ALL,
    "parity/test_matrix.py::.*-cuda:": 8,
    "parity/test_matrix.py": 1,
    "parity/test_properties.py": 0,
    "runtime/test_autograd.py::test_a_second_derivative": 0,
    "runtime/test_compile.py::test_(layers_compile_whole|the_registered.*attention)": 0,
    "runtime/test_distributed.py": 0,
    "runtime/test_fastpath.py::test_(every_check|new_sizes.*attention-cpp)": 0,
    "runtime/test_operators.py::test_(mypy|its_docstring.*attention)": 0,
    "runtime/test_temporaries.py::.*triton": 0,
    "runtime/test_transforms.py::test_(torch_func|a_vectorised)": 0,
    "runtime/test_(autograd|compile|compiled_views|fastpath|temporaries|transforms).py": 1,
    "scenarios/test_2": 16,
    "scenarios/test_3": 48,
    "test_benchmarks.py::test_(a_decoder_layer|the_quality)": 0,
    "test_benchmarks.py": 4,
    "test_docs.py::test_a_pages_python.*(attention|integration|mla|recurrent|small-c|transformers|tutorial)": 0,
}


def left_out(items):
    """The cases that are in no sample. A sample has a test's first case, and others at even steps."""
    names = {*state.catalog.specs(), *state.catalog.backends(), "cpu"}
    groups = defaultdict(list)
    for item in items:
        name = item.nodeid.removeprefix("tests/")
        pattern = next((pattern for pattern in SAMPLES if re.match(pattern, name)), None)
        if pattern and not item.get_closest_marker("sweep"):
            test, _, case = name.removesuffix("]").partition("[")
            needs = frozenset(mark.name for mark in item.iter_markers()) & {"gpu", "interpreter", "xla"}
            groups[pattern, test, needs, frozenset(case.split("-")) & names].append(item)
    for (pattern, *_), cases in groups.items():
        count = min(SAMPLES[pattern], len(cases))
        kept = {step * len(cases) // count for step in range(count)}
        yield from (case for place, case in enumerate(cases) if place not in kept)
