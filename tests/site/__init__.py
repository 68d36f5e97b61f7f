import gc

gc.set_threshold(20_000)  # At the default, a fifth of each start goes on collecting.
