"""The workload on each other server, and on none. Most of these need .venv-benchmark."""
