"""Annotation tools' files as rows. Each reader gives the `Picture`s of form.py, and records.py does the rest."""
