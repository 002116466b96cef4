"""Giving a pretrained model a shared layout, while keeping its predictions as far as possible."""
