"""What every layer needs of the machine: files, caches, memory, clocks and progress."""
