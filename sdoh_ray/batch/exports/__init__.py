"""`sdoh export`: a finished run as one file, in memory that does not grow with the run."""
