"""Launches nanolook/eval.py. See --help."""

from nanolook.eval import main

if __name__ == "__main__":
    main()
