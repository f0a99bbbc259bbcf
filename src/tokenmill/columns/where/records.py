"""`breakdown` still takes this name from here."""

from tokenmill.columns.where.values import NOT_A_VALUE as NOT_A_VALUE
