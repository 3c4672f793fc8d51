"""xipc inside other people's tools. Each module loads its tool only when it is used."""
