"""One module for each command, with its `main(argv)`."""
