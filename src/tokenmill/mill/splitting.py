"""`split_lines` can be imported from here too, as in earlier releases."""

from tokenmill.lines.splitting import split_lines as split_lines
