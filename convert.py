"""Launches nanolook/convert.py. See --help."""

from nanolook.convert import main

if __name__ == "__main__":
    main()
