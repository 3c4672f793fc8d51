"""A transfer of any size, as the parts in which it passes through a channel's slots."""
