"""The typed data that every other part speaks."""
