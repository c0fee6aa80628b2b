"""Stamps what a served process does into its ring. Needs the standard library alone."""
