"""Small language models and their inputs."""

import torch

from .package import m3

VOCAB = 50


def make_config(target, rank=None, **changes):
    mimo = {} if rank is None else {"is_mimo": True, "mimo_rank": rank}
    ssm_cfg = {"layer": "Mamba3", "d_state": target.d_state, "headdim": target.headdim, **mimo}
    sizes = {"d_model": 2 * target.headdim, "d_intermediate": 100, "n_layer": 2, "vocab_size": VOCAB}
    return {**sizes, "ssm_cfg": ssm_cfg, **changes}


def make_model(target, rank=None, **changes):
    """With an untied head, the next token depends on the context. A tied one repeats the last token until trained."""
    config = make_config(target, rank, **{"tie_embeddings": False, **changes})
    return m3.Mamba3LM(config, device=target.device, dtype=target.dtype, path=target.path)


def random_tokens(target, *shape):
    return torch.randint(VOCAB, shape, device=target.device)
