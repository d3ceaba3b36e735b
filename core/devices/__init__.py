"""Where jobs run: slots, locks, child processes and executors."""
