"""A second plugin, for the tests only: what they need in every process of the engine."""

import os

import torch


def _accept_greedily(out, ends, drafts, targets, bonus, is_greedy, longest):
    """A row of `out` gets the drafted tokens that the model agrees with, and the model's next one."""
    start = 0
    for row, end in enumerate(ends.tolist()):
        chosen = [*targets[start:end].tolist(), int(bonus[row])]
        for place, token in enumerate(chosen):
            out[row, place] = token
            if place < end - start and token != drafts[start + place]:
                break
        start = end


# The CPU worker's C++ ops. PyPI's wheel is built for CUDA and lacks them.
CPU_OPS = {
    "init_cpu_memory_env": lambda nodes: None,
    "compute_slot_mapping_kernel_impl": lambda *arguments: None,  # the places of attention's keys
    "greedy_argmax": lambda logits: logits.argmax(-1),
    "fused_gumbel_argmax": lambda logits, seeds: (logits - torch.empty_like(logits).exponential_().log()).argmax(-1),
    "rejection_greedy_sample_kernel_impl": _accept_greedily,
}


def _register_int8_rows():
    """Int8 weights with a scale for each row, in vLLM's parameter classes. Its own methods all need compiled ops."""
    from vllm.model_executor.layers import linear, quantization
    from vllm.model_executor.parameter import ChannelQuantScaleParameter, ModelWeightParameter

    @linear.register_weight_loader_v2_supported_method
    class Int8RowsMethod(linear.LinearMethodBase):
        def create_weights(self, layer, input_size_per_partition, output_partition_sizes, weight_loader, **others):
            rows, loading = sum(output_partition_sizes), {"output_dim": 0, "weight_loader": weight_loader}
            values = torch.empty(rows, input_size_per_partition, dtype=torch.int8)
            layer.weight = ModelWeightParameter(data=values, input_dim=1, **loading)
            layer.weight_scale = ChannelQuantScaleParameter(data=torch.empty(rows, 1), **loading)

        def apply(self, layer, x, bias=None):
            return torch.nn.functional.linear(x, layer.weight * layer.weight_scale)

    @quantization.register_quantization_config("int8_rows")
    class Int8Rows(quantization.QuantizationConfig):
        get_name = classmethod(lambda cls: "int8_rows")
        get_supported_act_dtypes = classmethod(lambda cls: [torch.float32, torch.bfloat16])
        get_min_capability = classmethod(lambda cls: 0)
        get_config_filenames = staticmethod(list)
        from_config = classmethod(lambda cls, config: cls())

        def get_quant_method(self, layer, prefix):
            return Int8RowsMethod() if isinstance(layer, linear.LinearBase) else None

        def __reduce__(self):
            return _int8_rows, ()


def _int8_rows():
    """Workers unpickle the configuration before they load plugins."""
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    return get_quantization_config("int8_rows")()


def register():
    if os.environ["VLLM_TARGET_DEVICE"] == "cpu":
        for name, function in CPU_OPS.items():
            setattr(torch.ops._C, name, function)
        # With these instructions vLLM would choose more of its C++, and keep every state in float32.
        torch.cpu._is_avx512_bf16_supported = torch.cpu._is_amx_tile_supported = lambda: False
    _register_int8_rows()
