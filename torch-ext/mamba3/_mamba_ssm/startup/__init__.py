"""A folder for PYTHONPATH, from which Python runs `sitecustomize` before any program."""
