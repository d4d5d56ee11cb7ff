"""Walk, split and store batches of any form."""
