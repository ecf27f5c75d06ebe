"""What runs in the pytest process: it watches ranks and reports for them."""
