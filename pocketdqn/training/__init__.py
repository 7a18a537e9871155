"""The training loop's support: the Algorithm protocol, preflight checks, counters and callbacks."""
