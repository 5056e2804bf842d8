"""How likely an answer, a field or a box is to be right."""
