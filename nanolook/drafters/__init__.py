"""What grows the tree of each step. The published lookahead is in lookahead.py, at the root."""
