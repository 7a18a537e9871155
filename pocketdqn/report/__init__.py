"""Compare run directories: statistics, verdicts, figures and a self-contained HTML page."""
