"""A pipeline says what is to be done, an executor says where, and `run` joins them."""
