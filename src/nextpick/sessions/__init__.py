"""Sessions and user profiles: their state, the rules that update them, and where they are stored."""
