"""Launches nanolook/bench.py. See --help."""

from nanolook.bench import main

if __name__ == "__main__":
    main()
