"""Giving a pretrained model a shared layout that keeps its predictions."""
