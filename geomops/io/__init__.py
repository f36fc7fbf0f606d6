"""One reader per mesh format. Each turns a file's bytes into `Polygons`, or raises ValueError with the cause."""
