"""A miniature project, and running the tools on it as commands."""

import os
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]

FILES = {
    "build.toml": """
[general]
name = "tiny"
version = 1
edition = 6
license = "Apache-2.0"
backends = ["cpu", "cuda"]

[torch]
stable-abi = { cpu = "2.10", cuda = "2.10" }
include = ["native"]
src = ["torch-ext/binding.cpp", "native/answer.cpp", "native/answer.h", "native/value.h"]

[kernel.fill]
language = "cpp-cuda"
depends = ["torch"]
cuda-capabilities = ["8.0+PTX", "99.0"]
src = ["native/fill.cu", "native/value.h"]

[kernel.future]
language = "cpp-cuda"
depends = ["torch"]
cuda-minver = "99.0"
cuda-capabilities = ["99.0"]
src = ["native/future.cu"]
""",
    "torch-ext/binding.cpp": """
#include <torch/csrc/stable/library.h>
#include "answer.h"
#include "registration.h"
STABLE_TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, m) { m.def("answer() -> int"); }
STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CompositeExplicitAutograd, m) {
  m.impl("answer", TORCH_BOX(&answer));
}
REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
""",
    "torch-ext/tiny/__init__.py": "from ._ops import add_op_namespace_prefix, ops\n",
    "native/answer.h": "#include <cstdint>\nint64_t answer();\n",
    "native/answer.cpp": '#include "answer.h"\n#include "value.h"\nint64_t answer() { return VALUE; }\n',
    "native/value.h": "#ifndef VALUE\n#define VALUE 41\n#endif\n",
    "native/fill.cu": '#include "value.h"\n__global__ void fill(int* out) { int forgotten; *out = VALUE; }\n',
    "native/future.cu": "#error no toolkit is new enough to compile this\n",
}

# Its extension calls nothing of libc's or libstdc++'s.
BARE_FILES = {
    "build.toml": """
[general]
name = "tiny"
version = 1
edition = 6
license = "Apache-2.0"
backends = ["cpu"]
hub.repo-id = "org/tiny"

[torch]
stable-abi = { cpu = "2.10" }
src = ["torch-ext/binding.cpp"]
""",
    "torch-ext/binding.cpp": '#include "registration.h"\nREGISTER_EXTENSION(TORCH_EXTENSION_NAME)\n',
    "torch-ext/tiny/__init__.py": "from . import _ops\n\nANSWER = 41\n__all__ = ['ANSWER']\n",
    "benchmarks/benchmark.py": "",
    "benchmarks/timing.py": "",
    "CARD.md": "{{ repo_id }} has {{ functions[0] }}\n",
    ".gitignore": "build/\n.cache/\n",
}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def python(*arguments, succeeds=True, cwd=REPOSITORY, **environment):
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert (result.returncode == 0) == succeeds, result.stdout
    return result.stdout


def run(tool, project, *options, **settings):
    return python("-m", f"tools.{tool}", "--project", project, *options, **settings)


def build_bare_release(project):
    """gcc, unlike g++, leaves libstdc++ out, so that any machine's compiler makes this manylinux_2_28."""
    run("builder", project, "--manylinux", "--backend=cpu", CXX="gcc")
