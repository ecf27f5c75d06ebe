"""What each launcher tells the processes that it starts, and how to read a rank from that."""
