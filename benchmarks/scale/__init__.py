"""Triage of large generated jobs. docs/scale.md has the figures."""
