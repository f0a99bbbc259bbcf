"""To be deleted, once nothing imports it."""

from tokenmill.core.tables import warn_of_kinds as warn_of_kinds
