"""Moving named arrays of any total size through a channel's slots."""
