"""What every op stands on: the op helper, the native modules and shared checks."""
