"""What to launch, decided from options and hardware. Nothing here starts a process."""
