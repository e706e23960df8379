"""What code in a rank calls on: who it is, and how it meets the others."""
