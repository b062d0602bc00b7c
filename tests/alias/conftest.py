from support.alias import causal_conv1d, mamba_ssm  # noqa: F401 (fixtures)
