class Elsewhere:
    """For a site whose "default" is empty."""

    def db_for_read(self, model, **hints):
        return "other"

    db_for_write = db_for_read
