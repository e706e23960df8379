"""Values on their way to the ranks, and back."""
