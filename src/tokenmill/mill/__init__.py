"""Making datasets: plan the pieces, work on each, and publish the result."""
