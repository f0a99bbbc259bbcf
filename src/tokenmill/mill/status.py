"""`status` serves every pipeline. It can be imported from here too, as in earlier releases."""

from tokenmill.pipeline.status import status as status
