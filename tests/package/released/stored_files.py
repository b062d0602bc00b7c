"""Stores objects as a user of the pip package would, and computes results from the stored files.

python stored_files.py write FOLDER
python stored_files.py read FOLDER RESULTS
"""

import copy
import dataclasses
import io
import operator
import pickle
import sys
import tempfile
import traceback
from pathlib import Path

import mamba3
import torch
from torch import nn

SIZES = {"d_state": 4, "headdim": 4}
LAYERS = {
    "siso": {},
    "mimo": {"is_mimo": True, "mimo_rank": 2, "is_outproj_norm": True, "ngroups": 2, "A_activation": "softplus"},
}
MODELS = {
    "tied": {"n_layer": 1, "rms_norm": False, "ssm_cfg": SIZES},
    "untied": {"n_layer": 2, "d_intermediate": 1, "tie_embeddings": False, "ssm_cfg": {**SIZES, **LAYERS["mimo"]}},
}


def new_modules():
    layers = {name: mamba3.Mamba3(4, **SIZES, **settings) for name, settings in LAYERS.items()}
    models = {name: mamba3.Mamba3LM({"d_model": 4, "vocab_size": 13, **config}) for name, config in MODELS.items()}
    return {**layers, **models}


def new_values(modules, inputs):
    model, (q, k, v), dt = modules["untied"], torch.ones(3, 1, 2, 1, 4), torch.ones(1, 1, 2)
    shape = {"batch": 1, "seqlen": 8, "nheads": 2, "num_angles": 1, "dtype": torch.float32, **SIZES}
    with torch.no_grad():
        state = modules["mimo"].forward_with_state(inputs["u"])[1]
        return {
            "State": state,
            "Gradients": mamba3.backward(v, q, k, v, -dt, dt, dt),
            "Plan": mamba3.dispatch("forward", **shape, device="cpu"),
            "Config": model.config,
            "Scores": model(inputs["ids"]),
            "Generated": model.generate(inputs["ids"], max_new_tokens=2, return_dict_in_generate=True),
        }


def reachable(name, modules, values):
    """The function or class of this name, found as a program finds it: without naming a private module."""
    if name.startswith("mamba3."):
        return operator.attrgetter(name.removeprefix("mamba3."))(mamba3)
    if name.startswith("model."):
        return type(modules["untied"].get_submodule(name.removeprefix("model.")))
    return type(values[name])


def write(folder):
    torch.manual_seed(0)
    modules, inputs = new_modules(), {"u": torch.randn(2, 5, 4), "ids": torch.randint(13, (2, 5))}
    with torch.no_grad():
        for module in modules.values():
            for parameter in module.parameters():
                parameter.add_(0.3 * torch.randn_like(parameter))
    values = new_values(modules, inputs)
    names = [f"mamba3.{name}" for name in mamba3.__all__ if name != "layers"]
    names += [f"mamba3.layers.{name}" for name in mamba3.layers.__all__]
    names += [f"model.backbone{part}" for part in ("", ".norm_f", ".layers.0", ".layers.0.mlp", ".layers.0.mixer.norm")]
    names += ["Config", "Scores", "Generated"]
    stateless = {f"layers.{name}": getattr(mamba3.layers, name)() for name in mamba3.layers.__all__}

    folder.mkdir()
    pickles = {name: pickle.dumps(reachable(name, modules, values)) for name in names}
    (folder / "names.pkl").write_bytes(pickle.dumps(pickles))
    torch.save(inputs, folder / "inputs.pt")
    torch.save(values, folder / "values.pt")
    torch.save({**modules, **stateless}, folder / "modules.pt")
    torch.save({name: module.state_dict() for name, module in modules.items()}, folder / "state_dicts.pt")
    modules["untied"].save_pretrained(folder / "checkpoint")
    torch.save({reader.__name__: reader(folder, inputs) for reader in READERS}, folder / "results.pt")


def use_layer(layer, inputs):
    u = inputs["u"].clone().requires_grad_()
    y = layer(u)
    results = {"y": y.detach(), "du": torch.autograd.grad(y, u, inputs["u"])[0]}
    with torch.no_grad():
        state = layer.allocate_inference_cache(2)
        return {**results, "prefill": layer.prefill(u, state), "step": layer.step(u[:, 0], *state)[0]}


@torch.no_grad()
def use_model(model, inputs):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        saved_again = mamba3.Mamba3LM.from_pretrained(folder)
    return {
        "logits": model(inputs["ids"]).logits,
        "logits when saved again": saved_again(inputs["ids"]).logits,
        "tokens": model.generate(inputs["ids"], max_new_tokens=3),
        "is tied": model.lm_head.weight is model.backbone.embedding.weight,
    }


def use(module, inputs):
    parameters = {name: (*x.shape, hasattr(x, "_no_weight_decay")) for name, x in module.named_parameters()}
    return {"parameters": parameters, **(use_layer if isinstance(module, mamba3.Mamba3) else use_model)(module, inputs)}


def fields_of(value):
    names = getattr(value, "_fields", None) or [field.name for field in dataclasses.fields(value)]
    return {name: getattr(value, name) for name in names}


def missing_attributes(stored, new):
    """Unpickling skips `__init__`, so what that has come to set needs a default in the class."""
    parts = [(stored.get_submodule(name), part) for name, part in new.named_modules()]
    parts += [(stored.config, new.config)] if hasattr(new, "config") else []
    return sorted({f"{type(x).__name__}.{key}" for old, x in parts for key in vars(x) if not hasattr(old, key)})


def load_only_weights(folder, file, inputs):
    """With the classes allowed that a program can reach. torch matches them by `__module__` and name."""
    modules = new_modules()
    values = new_values(modules, inputs)
    ours = [reachable(name, modules, values) for name in pickle.loads((folder / "names.pkl").read_bytes())]
    with torch.serialization.safe_globals([*ours, nn.Linear, nn.Embedding, nn.ModuleList]):
        return torch.load(folder / file, weights_only=True)


def functions_and_classes(folder, inputs):
    modules = new_modules()
    values = new_values(modules, inputs)
    pickles = pickle.loads((folder / "names.pkl").read_bytes())
    return {name: pickle.loads(data) is reachable(name, modules, values) for name, data in pickles.items()}


def pickled_values(folder, inputs):
    values = torch.load(folder / "values.pt", weights_only=False)
    return {name: fields_of(value) for name, value in values.items()}


def values_as_weights(folder, inputs):
    return {name: fields_of(value) for name, value in load_only_weights(folder, "values.pt", inputs).items()}


@torch.no_grad()
def continued_state(folder, inputs):
    layer, state = new_modules()["mimo"], torch.load(folder / "values.pt", weights_only=False)["State"]
    layer.load_state_dict(torch.load(folder / "state_dicts.pt", weights_only=True)["mimo"])
    return {"y": layer.forward_with_state(inputs["u"], state)[0], "step": layer.step(inputs["u"][:, 0], *state)[0]}


def pickled_modules(folder, inputs):
    stored, results = torch.load(folder / "modules.pt", weights_only=False), {}
    for name, new in new_modules().items():
        module, again = stored.pop(name), io.BytesIO()
        torch.save(copy.deepcopy(module), again)
        again = torch.load(io.BytesIO(again.getvalue()), weights_only=False)
        results[name] = {**use(module, inputs), "missing attributes": missing_attributes(module, new)}
        results[f"{name}, copied and pickled again"] = use(again, inputs)
    return {**results, **{name: type(x) is operator.attrgetter(name)(mamba3) for name, x in stored.items()}}


def modules_as_weights(folder, inputs):
    stored = load_only_weights(folder, "modules.pt", inputs)
    return {name: use(stored[name], inputs) for name in [*LAYERS, *MODELS]}


def state_dicts(folder, inputs):
    stored, modules = torch.load(folder / "state_dicts.pt", weights_only=True), new_modules()
    for name, module in modules.items():
        module.load_state_dict(stored[name], strict=True)
    return {name: {**use(module, inputs), "keys": list(module.state_dict())} for name, module in modules.items()}


def checkpoint_folder(folder, inputs):
    return use(mamba3.Mamba3LM.from_pretrained(folder / "checkpoint"), inputs)


READERS = [
    functions_and_classes,
    pickled_values,
    values_as_weights,
    continued_state,
    pickled_modules,
    modules_as_weights,
    state_dicts,
    checkpoint_folder,
]


def read(folder, destination):
    """A reader that fails leaves its traceback in place of its results, so that the others still run."""
    inputs, results = torch.load(folder / "inputs.pt", weights_only=True), {}
    for reader in READERS:
        try:
            results[reader.__name__] = reader(folder, inputs)
        except Exception:
            results[reader.__name__] = traceback.format_exc()
    torch.save(results, destination)


if __name__ == "__main__":
    {"write": write, "read": read}[sys.argv[1]](*map(Path, sys.argv[2:]))
