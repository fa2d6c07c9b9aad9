"""What the checks of functions share: running scenarios, and judging what they yield."""
