"""nvidia-smi's output, with a module for each of its forms."""
