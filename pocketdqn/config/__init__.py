"""Settings: validated groups in code, and flat names in flags, keywords and config.json."""
