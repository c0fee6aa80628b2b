"""Evidence in, verdict out. No I/O and no clock."""
