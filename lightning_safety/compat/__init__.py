"""Every private name of a library that we touch, and all that differs between its versions. Private."""
