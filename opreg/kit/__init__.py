"""What a backend may use of opreg besides the registry: shapes, dtypes, alignment, GPUs and the native build.

These names are supported like those of `opreg` itself. docs/writing-a-backend.md shows them in use.
"""

from opreg.core.call import TensorInfo
from opreg.core.dtypes import CACHE_DTYPES, FLOAT8, FLOATS, INDICES
from opreg.core.errors import MissingTool
from opreg.core.machine import Gpu, gpu_of, missing_device
from opreg.core.marks import skip_mark
from opreg.kit.alignment import aligned, declines_strides, is_aligned
from opreg.kit.call_path import use_native_call_path
from opreg.kit.kernel import load_kernel
from opreg.kit.modules import import_modules
from opreg.kit.prebuilt import declining_unbuilt, nothing_built
from opreg.kit.toolchain import NoCompiler, Toolchain, anchored, cxx_command, find_program, missing_cxx, output_of
from opreg.ops.attention.shapes import MOST_KEYS, Extent, first_bad_bound
from opreg.ops.cache_copy.shapes import BlockViews
from opreg.ops.kv_cache.shapes import CacheShape, harmless_writes
from opreg.ops.recurrent.shapes import Sequences, store_states
from opreg_reference.formats import Coding, KvFormat, codings

__all__ = [
    "CACHE_DTYPES",
    "FLOAT8",
    "FLOATS",
    "INDICES",
    "MOST_KEYS",
    "BlockViews",
    "CacheShape",
    "Coding",
    "Extent",
    "Gpu",
    "KvFormat",
    "MissingTool",
    "NoCompiler",
    "Sequences",
    "TensorInfo",
    "Toolchain",
    "aligned",
    "anchored",
    "codings",
    "cxx_command",
    "declines_strides",
    "declining_unbuilt",
    "find_program",
    "first_bad_bound",
    "gpu_of",
    "harmless_writes",
    "import_modules",
    "is_aligned",
    "load_kernel",
    "missing_cxx",
    "missing_device",
    "nothing_built",
    "output_of",
    "skip_mark",
    "store_states",
    "use_native_call_path",
]
