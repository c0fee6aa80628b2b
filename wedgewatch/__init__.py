"""A watchdog and diagnostics toolkit for hung distributed PyTorch jobs."""
