"""Training loops, calibration, and their runs on Ray Train."""
