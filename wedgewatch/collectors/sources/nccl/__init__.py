"""What NCCL's watchdog in torch, and NCCL's own RAS, say about a hang."""
