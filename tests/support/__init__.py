"""What the tests share. The names here serve every subject; `cases`, `layer`, `model`, `ranks`, `selective` and
`family` hold what only some need.

pytest finds this package because conftest.py lies beside it. A script needs PYTHONPATH=tests.
"""

from .bounds import BOUNDS, TOLERANCES, is_within, tf32_switch
from .calls import (
    OPTIONAL_TENSORS,
    TOKEN_AXIS,
    make_call,
    map_tensors,
    named_state,
    plan_for,
    rows,
    tensors_of,
    tokens,
    with_tensors,
    without,
)
from .card import capture, peak_bytes, poisoned_memory
from .comparison import assert_close, assert_equal, error, errors, misses
from .compiling import compile_counting_graphs, with_dynamic_length
from .evaluation import (
    MAX_REFERENCE_TOKENS,
    exact,
    exact_gradients,
    explicit_gradients,
    gradients,
    outputs,
    random_cotangents,
)
from .package import PROJECT, TESTS, VARIANT, m3
from .scan import cancelled_gradients, check_backward, check_forward
from .targets import (
    CPU,
    CUDA_TORCH,
    FRAGMENTS,
    HOPPER,
    KERNELS,
    PANELS,
    PORTABLE,
    PORTABLE_FLOAT32,
    Target,
    on,
    siso_and_mimo,
)

__all__ = [
    "BOUNDS",
    "CPU",
    "CUDA_TORCH",
    "FRAGMENTS",
    "HOPPER",
    "KERNELS",
    "MAX_REFERENCE_TOKENS",
    "OPTIONAL_TENSORS",
    "PANELS",
    "PORTABLE",
    "PORTABLE_FLOAT32",
    "PROJECT",
    "TESTS",
    "TOKEN_AXIS",
    "TOLERANCES",
    "VARIANT",
    "Target",
    "assert_close",
    "assert_equal",
    "cancelled_gradients",
    "capture",
    "check_backward",
    "check_forward",
    "compile_counting_graphs",
    "error",
    "errors",
    "exact",
    "exact_gradients",
    "explicit_gradients",
    "gradients",
    "is_within",
    "m3",
    "make_call",
    "map_tensors",
    "misses",
    "named_state",
    "on",
    "outputs",
    "peak_bytes",
    "plan_for",
    "poisoned_memory",
    "random_cotangents",
    "rows",
    "siso_and_mimo",
    "tensors_of",
    "tf32_switch",
    "tokens",
    "with_dynamic_length",
    "with_tensors",
    "without",
]
