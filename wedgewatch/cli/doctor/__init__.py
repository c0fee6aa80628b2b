"""`wedgewatch doctor`."""
