"""Scores of a model, and plots."""
