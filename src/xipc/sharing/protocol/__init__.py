"""What passes between an exporter and an importer: handles, names, messages and trees."""
