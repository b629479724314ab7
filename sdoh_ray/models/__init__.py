"""The stages of a cascade, their folders and their runtimes."""
