"""`wedgewatch top`."""
