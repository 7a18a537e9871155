"""The operating system: threads, processes, memory, devices, signals and the console."""
