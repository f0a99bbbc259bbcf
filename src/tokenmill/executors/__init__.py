"""Where work runs. An executor maps a function over numbered items and knows nothing about them."""
