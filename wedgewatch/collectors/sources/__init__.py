"""Readers of other tools' output, one module for each. `registry` lists them."""
