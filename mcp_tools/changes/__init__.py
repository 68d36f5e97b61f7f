"""What a call changed in the database. `recorder` is the way in, and `data` is what comes out."""
