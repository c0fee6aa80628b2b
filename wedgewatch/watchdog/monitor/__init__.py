"""What `wedgewatch check` does: one look at every job on a host, by a deadline."""
