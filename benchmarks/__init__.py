"""Speed and memory beside the peer libraries: `python -m benchmarks --help`."""
