"""Speed measurements of Rushlight and its peers."""
