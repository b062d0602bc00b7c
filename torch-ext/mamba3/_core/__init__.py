"""What every family of ops shares. Nothing here knows of any one of them."""
