import atexit
import gc

gc.set_threshold(20_000)  # At the default, a fifth of each start goes on collecting.
atexit.register(gc.freeze)  # And as much again at the exit.
