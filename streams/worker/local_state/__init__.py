"""Sessions and profiles on local disk. The files are a copy of the changelog, and can always be rebuilt from it."""
