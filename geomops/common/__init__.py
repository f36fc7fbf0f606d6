"""What ops and references both use: result types, option checks and shared maths."""
