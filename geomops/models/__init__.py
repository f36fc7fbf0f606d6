"""Statistical and multi-resolution models of shapes."""
