"""Builds build/<variant>/ from build.toml as kernel-builder does, without Nix. See docs/building.md."""
