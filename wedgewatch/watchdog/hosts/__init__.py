"""The exchange between the hosts of a job, through the store that the job already has."""
