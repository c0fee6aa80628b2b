"""`wedgewatch demo`: a small real server, and ways to wedge it."""
