"""The clients and tokens that act as a user: listing them, and taking their access back."""
