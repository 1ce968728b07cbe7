"""What every device of a fleet shares, and how it is made, checked and scored."""
