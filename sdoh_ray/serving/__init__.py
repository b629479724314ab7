"""The cascade as a chain of Ray Serve deployments, behind an HTTP API."""
