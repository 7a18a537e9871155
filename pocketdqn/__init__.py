"""Everything behind the five top-level files. docs/architecture.md describes the layers."""

__version__ = "0.7.0"
