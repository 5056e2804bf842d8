"""All that differs between model families. Each is a folder with a data side and a model side."""
