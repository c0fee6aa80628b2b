"""The logs of the engines, gloo, torchrun and the kernel."""
