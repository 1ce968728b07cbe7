"""Group passes, in which the whole fleet averages its steps at once. Start reading at strategy.py."""
