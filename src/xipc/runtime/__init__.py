"""Process-wide plumbing: devices, deadlines, lifetimes, background clean-up and forks."""
