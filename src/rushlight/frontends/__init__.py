"""Front ends: each turns one kind of model into graphs."""
