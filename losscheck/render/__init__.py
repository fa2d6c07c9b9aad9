"""Reports for people: the terminal, HTML and Markdown."""
