"""Builds the Paddle kernels ahead of time: `python setup_paddle.py build|install|bdist_wheel`."""

from build_support.setup_commands import main

if __name__ == "__main__":
    main("paddle")
