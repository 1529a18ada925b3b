"""Where a job's processes find the function that was submitted from Python."""

MODULE = "shoal.api.payload"
"""The job's command runs this."""
VARIABLE = "SHOAL_PAYLOAD"
FILE = ".shoal-parcel"
"""Its name among the files that travel to Kubernetes."""
