"""The processes that start and watch the ranks of one machine."""
