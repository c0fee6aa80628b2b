"""Measures how often the verdict is right, on real gloo jobs that a seed makes up."""
