"""The `watch` and `play` commands: episodes in a window or a video."""
