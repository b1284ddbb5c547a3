"""What the engines' plugins share."""
