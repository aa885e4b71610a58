"""A plan as text, explanation, comparison, page and trace."""
