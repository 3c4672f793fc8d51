"""What channels, queues and publishers share: offering a name, joining, members and waiting."""
