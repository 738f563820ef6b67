"""A bundle is one file that runs trainlaunch in an image that does not have it installed."""
