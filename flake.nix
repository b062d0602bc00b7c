{
  description = "Mamba-3 CUDA kernels";
  inputs.kernel-builder.url = "github:huggingface/kernels";
  outputs =
    inputs:
    inputs.kernel-builder.lib.genKernelFlakeOutputs {
      self = inputs.self;
      path = ./.;
    };
}
