"""Mamba-3 for vLLM, which finds this package through the entry point `vllm.general_plugins`."""

ARCHITECTURE = "Mamba3ForCausalLM"
VLLM_RELEASE = "0.33"


def register() -> None:
    """Every process of vLLM calls this, whatever it serves. So it loads no kernels, and another release goes on."""
    import vllm
    from vllm.logger import init_logger

    if not vllm.__version__.startswith(f"{VLLM_RELEASE}."):
        message = "Mamba-3 is not registered: its plugin is for vLLM %s, and this is %s"
        init_logger(f"vllm.{__name__}").warning(message, VLLM_RELEASE, vllm.__version__)
        return

    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP
    from vllm.transformers_utils.config import _CONFIG_FORMAT_TO_CONFIG_PARSER as parsers

    from .checkpoint import LOAD_FORMAT, Mamba3Loader, knowing_mamba3
    from .settings import Mamba3Settings

    vllm.ModelRegistry.register_model(ARCHITECTURE, f"{__name__}.model:{ARCHITECTURE}")
    MODELS_CONFIG_MAP[ARCHITECTURE] = Mamba3Settings
    register_model_loader(LOAD_FORMAT)(Mamba3Loader)
    # A parser under a name of its own would need --config-format.
    parsers["hf"] = knowing_mamba3(parsers["hf"])
