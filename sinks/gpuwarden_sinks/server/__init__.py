"""What the server's services run on: the supervisor, the store, HTTP and Kafka."""
