"""What is generated from the code: the page of config keys, the record of the public API, and the site."""
