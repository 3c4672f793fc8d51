"""The importer's side: connecting, leasing, mapping and rebuilding the object."""
