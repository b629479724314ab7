"""Scoring files of notes on Ray Data."""
