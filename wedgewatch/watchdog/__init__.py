"""Watches live jobs: alarm episodes and actions."""
