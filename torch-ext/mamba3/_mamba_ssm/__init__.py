"""The import paths of `mamba_ssm` and `causal_conv1d`, and their functions as adapters over this package's ops."""
