"""What is secret, and how it is masked and sealed."""
