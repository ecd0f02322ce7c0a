"""Ways to learn who holds each GPU."""
