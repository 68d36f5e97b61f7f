"""The sessions of the 2025 revisions: their store, questions, cancellations and subscriptions."""
