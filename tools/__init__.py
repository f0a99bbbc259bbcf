"""What makes the manual's reference and its site. None of it is installed with the package."""
