"""Ways to show the state of a run."""
