"""Threads, timers, and the crossings between blocking code and coroutines."""
