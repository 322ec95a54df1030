"""The build of the site, and the commands of the Makefile. Not part of the installed package."""
