"""Per-token features from spaCy, scispaCy and MedCAT, for the enriched encoder."""
