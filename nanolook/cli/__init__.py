"""What the scripts share: flags, and what they print."""
