"""What a model is built of beside `Mamba3`, with the constructors, parameters and methods of `mamba_ssm`'s modules."""
