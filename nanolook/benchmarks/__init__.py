"""bench.py's subcommands."""
