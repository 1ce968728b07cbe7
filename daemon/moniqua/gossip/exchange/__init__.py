"""One exchange between two neighbours, and what it transfers."""
