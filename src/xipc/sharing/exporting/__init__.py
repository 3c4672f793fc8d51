"""The exporter's side: describing an object, keeping the books, and serving importers."""
