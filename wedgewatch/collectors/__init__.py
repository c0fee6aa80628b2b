"""Turns live sources and files into evidence, and writes and reads specimens."""
