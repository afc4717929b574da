"""Arrays and images from users' files."""
