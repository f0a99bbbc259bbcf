"""Making datasets. `build` is plan, encode and arrange; `convert` is plan and arrange."""
