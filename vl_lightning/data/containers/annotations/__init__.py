"""Annotation tools' files as rows. Each reader gives the `Picture`s of `form.py`, which does all the rest."""
