"""The notebook's side of a run."""
