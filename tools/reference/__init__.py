"""What is generated from the code: the page of config keys, and the record of the public API."""
