"""Saved stacks and profiles: py-spy's, and those that Python prints itself."""
