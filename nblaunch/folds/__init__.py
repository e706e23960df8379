"""Many independent runs of one function or cell, a few at a time."""
