"""Files and checkpoint state: atomic writes, strict state dicts and format migrations."""
