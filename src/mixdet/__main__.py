"""`python -m mixdet` is the mixdet command."""

from mixdet.cli.main import main

if __name__ == "__main__":
    main(prog_name="mixdet")
