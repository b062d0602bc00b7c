"""public_api.txt has the public signatures and op schemas. Running this file with PYTHONPATH=tests rewrites it."""

import inspect
import re
from pathlib import Path

import torch
from support import m3

RECORD = Path(__file__).with_name("public_api.txt")
SPECIAL_METHODS = ("__init__", "__call__")


def parameters(function):
    """Without annotations, whose spelling depends on the version of Python."""
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    text = re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(bare)))
    # layers.causal_conv1d_fn shows this one only beside a transformers that has it.
    return text.replace("dilation=1, **kwargs", "**kwargs")


def is_ours(value):
    return value.__module__.partition(".")[0] == m3.__name__


def describe(name, value):
    if inspect.ismodule(value):
        members = getattr(value, "__all__", None) or [
            member for member, item in vars(value).items() if callable(item) and is_ours(item) and member[0] != "_"
        ]
        for member in sorted(members):
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isclass(value) and issubclass(value, tuple):
        yield f"{name}: named tuple of {', '.join(value._fields)}"
    elif inspect.isclass(value):
        yield f"{name}: class"
        own = {member for base in value.__mro__ if is_ours(base) for member in vars(base)}
        for member in sorted(member for member in own if member[0] != "_" or member in SPECIAL_METHODS):
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif callable(value):
        yield name + parameters(value)
    else:
        yield f"{name}: attribute"


def op_schemas():
    """Without the namespace, which is the build's id. Exported programs and engines' graph passes name the ops."""
    namespace = m3._ops.add_op_namespace_prefix("")
    schemas = [str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith(namespace)]
    return sorted(f"op {schema.removeprefix(namespace)}" for schema in schemas)


def interface():
    return [*describe("mamba3", m3), *op_schemas()]


def test_the_public_interface_is_the_recorded_one():
    assert interface() == RECORD.read_text().splitlines()


if __name__ == "__main__":
    RECORD.write_text("\n".join(interface()) + "\n")
