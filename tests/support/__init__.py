"""What the tests share. The names here serve every subject; `cases`, `layer`, `model`, `ranks`, `selective` and
`family` hold what only some need.

pytest finds this package because conftest.py lies beside it. A script needs PYTHONPATH=tests.
"""

from .bounds import TF32_TOLERANCE, TOLERANCES, Tolerance, tf32_switch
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
from .package import PROJECT, TESTS, m3
from .scan import check_backward, check_forward, ill_conditioned_gradients
from .targets import CPU, CUDA_TORCH, HOPPER, KERNELS, PORTABLE, PORTABLE_FLOAT32, Target, on, siso_and_mimo

__all__ = [
    "CPU",
    "CUDA_TORCH",
    "HOPPER",
    "KERNELS",
    "MAX_REFERENCE_TOKENS",
    "OPTIONAL_TENSORS",
    "PORTABLE",
    "PORTABLE_FLOAT32",
    "PROJECT",
    "TESTS",
    "TF32_TOLERANCE",
    "TOKEN_AXIS",
    "TOLERANCES",
    "Target",
    "Tolerance",
    "assert_close",
    "assert_equal",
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
    "ill_conditioned_gradients",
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
